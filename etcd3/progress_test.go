package etcd3

import (
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
)

// deafStream takes requests and answers none.
type deafStream struct{ etcdserverpb.Watch_WatchClient }

func (deafStream) Send(*etcdserverpb.WatchRequest) error { return nil }

func TestAStreamThatStopsAnsweringIsHungUp(t *testing.T) {
	for name, c := range map[string]struct {
		hasAnswered, getsEvents bool
		waited                  time.Duration
		want                    bool
	}{
		"silent for too long":         {hasAnswered: true, waited: maxSilence + time.Second, want: true},
		"not yet":                     {hasAnswered: true, waited: maxSilence},
		"busy sending events":         {hasAnswered: true, getsEvents: true, waited: 2 * maxSilence},
		"on an etcd that never would": {waited: 2 * maxSilence},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f, hungUp := &progressRequests{}, false
				f.attach(deafStream{}, func() { hungUp = true })
				f.heard(c.hasAnswered)
				// Time in which nothing was asked is no silence.
				time.Sleep(time.Hour)
				f.request()
				for range c.waited / time.Second {
					time.Sleep(time.Second)
					if c.getsEvents {
						f.heard(false)
					}
					f.request()
				}
				if hungUp != c.want {
					t.Errorf("hung up: %t, want %t", hungUp, c.want)
				}
			})
		})
	}
}

func TestWhenProgressIsRequestedAgain(t *testing.T) {
	last := progressNeed{wanted: 15, received: 10, known: 20}
	for name, c := range map[string]struct {
		need  progressNeed
		after time.Duration
		want  bool
	}{
		"the same revision":              {need: last},
		"the same, later":                {need: last, after: minProgressInterval, want: true},
		"another that the last covers":   {need: progressNeed{wanted: 20, received: 10, known: 20}},
		"one that etcd has made since":   {need: progressNeed{wanted: 21, received: 10, known: 21}, want: true},
		"one that etcd may not have":     {need: progressNeed{wanted: 99, received: 10, known: 21}},
		"any, once the last has arrived": {need: progressNeed{wanted: 99, received: 20, known: 21}, want: true},
	} {
		var pace progressPace
		now := time.Now()
		if first, got := pace.allow(last, now), pace.allow(c.need, now.Add(c.after)); !first || got != c.want {
			t.Errorf("%s: got %t, then %t", name, first, got)
		}
	}
}

func TestFutureRevisionsShareTheirRequests(t *testing.T) {
	var pace progressPace
	sent, start := 0, time.Now()
	for i := range int64(10_000) {
		if pace.allow(progressNeed{wanted: 1e9 + i, received: i, known: i}, start.Add(time.Duration(i)*time.Millisecond)) {
			sent++
		}
	}
	if sent < 100 || sent > 110 {
		t.Errorf("%d requests in ten seconds, want about one in %v", sent, maxProgressInterval)
	}
}
