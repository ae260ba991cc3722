package session

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/internal/feed"
	"github.com/crowsnest/crowsnest/internal/pause"
	"github.com/crowsnest/crowsnest/internal/worker"
	"github.com/crowsnest/crowsnest/watchcache"
)

const (
	minHealDelay = 250 * time.Millisecond
	maxHealDelay = 10 * time.Second
	// healStep is how many failures end a round, which spares a KMS or webhook that is down.
	healStep = 32
	// retrySpacing is the least time between two attempts that requests cause, and retryTimeout how
	// long a request waits for its own.
	retrySpacing = 250 * time.Millisecond
	retryTimeout = time.Second
)

// healer decodes unreadable values again until they succeed, change or go away. It works through
// them at growing intervals, and tries at once those that requests have met.
type healer struct {
	ctx     context.Context
	rounds  *worker.Queue[struct{}]
	retries *worker.Queue[retryRequest]
	// retryingSince is when the attempt for requests that is under way began.
	retryingSince atomic.Pointer[time.Time]

	cache    *watchcache.Cache
	decoder  *decoder
	onHealed func()
}

type retryRequest struct {
	entry    *watchcache.Entry
	deadline time.Time
	tried    chan struct{}
}

func newHealer(ctx context.Context, cache *watchcache.Cache, decoder *decoder, onHealed func()) *healer {
	h := &healer{cache: cache, decoder: decoder, onHealed: onHealed}
	h.ctx, h.rounds, h.retries = ctx, worker.NewQueue(ctx, h.heal), worker.NewQueue(ctx, h.serveRetries)
	return h
}

// wait is for after the context has ended.
func (h *healer) wait() {
	h.rounds.Wait()
	h.retries.Wait()
}

// retry reports whether the entry has been tried since the call, and before the deadline.
func (h *healer) retry(ctx context.Context, e *watchcache.Entry, deadline time.Time) bool {
	if since := h.retryingSince.Load(); since != nil && time.Since(*since) > retryTimeout {
		return false
	}
	request := retryRequest{entry: e, deadline: deadline, tried: make(chan struct{})}
	h.retries.Add(request)
	select {
	case <-request.tried:
		return true
	case <-time.After(time.Until(deadline)):
	case <-ctx.Done():
	}
	return false
}

// serveRetries tries a few of the entries, and if one succeeds, the unreadable ones after it.
func (h *healer) serveRetries(requests []retryRequest) []retryRequest {
	now := time.Now()
	requests = slices.DeleteFunc(requests, func(r retryRequest) bool { return now.After(r.deadline) })
	var batch []*watchcache.Entry
	for _, r := range requests {
		if len(batch) < maxRetriedAtOnce && !slices.Contains(batch, r.entry) {
			batch = append(batch, r.entry)
		}
	}
	h.retryingSince.Store(&now)
	if h.try(batch) > 0 {
		h.round(batch[0].Key())
	}
	h.retryingSince.Store(nil)
	requests = slices.DeleteFunc(requests, func(r retryRequest) bool {
		tried := slices.Contains(batch, r.entry)
		if tried {
			close(r.tried)
		}
		return tried
	})
	pause.For(h.ctx, retrySpacing)
	return requests
}

// startIfUnreadable starts healing if any of the entries, now applied, is unreadable.
func (h *healer) startIfUnreadable(entries []*watchcache.Entry) {
	if slices.ContainsFunc(entries, func(e *watchcache.Entry) bool { return e != nil && !e.Readable() }) {
		h.rounds.Add(struct{}{})
	}
}

func (h *healer) heal([]struct{}) []struct{} {
	first := unreadable(h.cache, "", 1)
	if len(first) == 0 {
		return nil
	}
	logger := klog.FromContext(h.ctx)
	_, err := first[0].Unreadable()
	logger.Error(err, "A stored value is unreadable; requests that cover its key fail until it is repaired or deleted",
		"key", first[0].Key(), "unreadable", h.cache.Snapshot().Size().Unreadable)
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
		batch := unreadable(h.cache, from, healStep)
		if len(batch) == 0 {
			return ""
		}
		from = batch[len(batch)-1].Key() + "\x00"
		if h.try(batch) == 0 && len(unreadable(h.cache, from, 1)) > 0 {
			return from
		}
	}
}

// try returns how many of the entries have healed.
func (h *healer) try(batch []*watchcache.Entry) int {
	records := make([]feed.Record, len(batch))
	for i, e := range batch {
		stored, _ := e.Unreadable()
		records[i] = feed.Record{Key: e.Key(), Revision: e.Revision(), Value: stored}
	}
	entries, err := h.decoder.once(h.ctx, records)
	if err != nil {
		return 0
	}
	healed := slices.DeleteFunc(entries, func(e *watchcache.Entry) bool { return !e.Readable() })
	for _, e := range healed {
		h.onHealed()
		h.cache.Heal(e)
	}
	return len(healed)
}

// unreadable returns up to n unreadable entries, from a key on.
func unreadable(cache *watchcache.Cache, from string, n int) []*watchcache.Entry {
	var entries []*watchcache.Entry
	for e := range cache.Snapshot().Unreadable(cache.Everything(), from) {
		if entries = append(entries, e); len(entries) == n {
			break
		}
	}
	return entries
}
