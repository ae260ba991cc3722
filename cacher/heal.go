package cacher

import (
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/etcd3"
	"github.com/crowsnest/crowsnest/internal/pause"
	"github.com/crowsnest/crowsnest/watchcache"
)

const (
	minHealDelay = 250 * time.Millisecond
	maxHealDelay = 10 * time.Second
	// healBatch is how many failures end a round, which spares a KMS or webhook that is down.
	healBatch = 32
)

// noteDamage wakes the healer if any of the entries, now applied, is unreadable.
func (s *session) noteDamage(entries []*watchcache.Entry) {
	if slices.ContainsFunc(entries, func(e *watchcache.Entry) bool { return e != nil && !readable(e) }) {
		select {
		case s.damaged <- struct{}{}:
		default:
		}
	}
}

// heal decodes unreadable values again until they succeed, change or go away.
func (s *session) heal() {
	logger := klog.FromContext(s.ctx)
	for {
		if first := s.unreadable("", 1); len(first) > 0 {
			_, err := first[0].Unreadable()
			logger.Error(err, "A stored value is unreadable; requests that cover its key fail until it is mended or deleted",
				"key", first[0].Key(), "unreadable", s.cache.Stats().Unreadable)
			retry := pause.Backoff{Min: minHealDelay, Max: maxHealDelay}
			for from := ""; len(s.unreadable("", 1)) > 0; from = s.healRound(from) {
				if !retry.Wait(s.ctx) {
					return
				}
			}
			logger.Info("All stored values are readable again")
		}
		select {
		case <-s.damaged:
		case <-s.ctx.Done():
			return
		}
	}
}

// healRound works from a key on until a whole batch fails, and returns where the next round
// starts. Moving on keeps values that stay broken from starving the others.
func (s *session) healRound(from string) string {
	for {
		batch := s.unreadable(from, healBatch)
		records := make([]etcd3.Record, len(batch))
		for i, e := range batch {
			stored, _ := e.Unreadable()
			records[i], from = etcd3.Record{Key: e.Key(), Revision: e.Revision(), Value: stored}, e.Key()+"\x00"
		}
		entries, err := s.decode(s.ctx, records)
		if err != nil {
			return ""
		}
		healed := slices.DeleteFunc(entries, func(e *watchcache.Entry) bool { return !readable(e) })
		for _, e := range healed {
			s.cache.Heal(e)
		}
		switch {
		case len(s.unreadable(from, 1)) == 0:
			return ""
		case len(healed) == 0:
			return from
		}
	}
}

// unreadable returns up to n unreadable entries, from a key on.
func (s *session) unreadable(from string, n int) []*watchcache.Entry {
	return take(s.cache.Snapshot().Unreadable(s.cache.Everything(), from), nil, n)
}
