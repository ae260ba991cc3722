package conn

import (
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestFragmentsComeOutAsWholeRevisions(t *testing.T) {
	var a assembler
	add := func(more bool, revisions ...int64) (whole []int64) {
		var events []*mvccpb.Event
		for _, revision := range revisions {
			events = append(events, &mvccpb.Event{Kv: &mvccpb.KeyValue{ModRevision: revision}})
		}
		for _, event := range a.add(events, more) {
			whole = append(whole, event.Kv.ModRevision)
		}
		return whole
	}
	expect.Equal(t, "first", add(true, 1, 2, 3, 3), []int64{1, 2})
	expect.Equal(t, "second", add(true, 3, 3), nil)
	expect.Equal(t, "third", add(true, 3, 4), []int64{3, 3, 3, 3, 3})
	expect.Equal(t, "last", add(false, 5), []int64{4, 5})
	expect.Equal(t, "midway", a.midway(), false)
}

// deafStream takes requests and answers none.
type deafStream struct{ etcdserverpb.Watch_WatchClient }

func (deafStream) Send(*etcdserverpb.WatchRequest) error { return nil }

func TestAStreamThatStopsAnsweringIsHungUp(t *testing.T) {
	for name, c := range map[string]struct {
		hasAnswered, getsEvents bool
		waited                  time.Duration
		want                    bool
	}{
		"silent for too long":         {hasAnswered: true, waited: progressTimeout + time.Second, want: true},
		"not yet":                     {hasAnswered: true, waited: progressTimeout},
		"busy sending events":         {hasAnswered: true, getsEvents: true, waited: 2 * progressTimeout},
		"on an etcd that never would": {waited: 2 * progressTimeout},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f, hungUp := &progressRequests{}, false
				f.attach(deafStream{}, func() { hungUp = true })
				f.noteResponse(c.hasAnswered)
				// Time in which nothing was asked is no silence.
				time.Sleep(time.Hour)
				f.request()
				for range c.waited / time.Second {
					time.Sleep(time.Second)
					if c.getsEvents {
						f.noteResponse(false)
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
