package conn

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
