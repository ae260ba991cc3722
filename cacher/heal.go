package cacher

import (
	"context"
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

// healer decodes unreadable values again until they succeed, change or go away.
type healer struct {
	errand[struct{}]
	cache   *watchcache.Cache
	decoder *decoder
}

func newHealer(ctx context.Context, cache *watchcache.Cache, decoder *decoder) *healer {
	h := &healer{cache: cache, decoder: decoder}
	h.ctx, h.step = ctx, h.heal
	return h
}

// notice starts healing if any of the entries, now applied, is unreadable.
func (h *healer) notice(entries []*watchcache.Entry) {
	if slices.ContainsFunc(entries, func(e *watchcache.Entry) bool { return e != nil && !readable(e) }) {
		h.add(struct{}{})
	}
}

func (h *healer) heal([]struct{}) []struct{} {
	first := unreadable(h.cache, "", 1)
	if len(first) == 0 {
		return nil
	}
	logger := klog.FromContext(h.ctx)
	_, err := first[0].Unreadable()
	logger.Error(err, "A stored value is unreadable; requests that cover its key fail until it is mended or deleted",
		"key", first[0].Key(), "unreadable", h.cache.Stats().Unreadable)
	retry := pause.Backoff{Min: minHealDelay, Max: maxHealDelay}
	for from := ""; len(unreadable(h.cache, "", 1)) > 0; from = h.round(from) {
		if !retry.Wait(h.ctx) {
			return nil
		}
	}
	logger.Info("All stored values are readable again")
	return nil
}

// round works from a key on until a whole batch fails, and returns where the next round
// starts. Moving on keeps values that stay broken from starving the others.
func (h *healer) round(from string) string {
	for {
		batch := unreadable(h.cache, from, healBatch)
		records := make([]etcd3.Record, len(batch))
		for i, e := range batch {
			stored, _ := e.Unreadable()
			records[i], from = etcd3.Record{Key: e.Key(), Revision: e.Revision(), Value: stored}, e.Key()+"\x00"
		}
		entries, err := h.decoder.once(h.ctx, records)
		if err != nil {
			return ""
		}
		healed := slices.DeleteFunc(entries, func(e *watchcache.Entry) bool { return !readable(e) })
		for _, e := range healed {
			h.cache.Heal(e)
		}
		switch {
		case len(unreadable(h.cache, from, 1)) == 0:
			return ""
		case len(healed) == 0:
			return from
		}
	}
}

// unreadable returns up to n unreadable entries, from a key on.
func unreadable(cache *watchcache.Cache, from string, n int) []*watchcache.Entry {
	return take(cache.Snapshot().Unreadable(cache.Everything(), from), nil, n)
}
