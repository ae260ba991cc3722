package etcd3

import (
	"context"
	"errors"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/crowsnest/crowsnest/etcd3/internal/conn"
	"github.com/crowsnest/crowsnest/internal/feed"
	"github.com/crowsnest/crowsnest/internal/memory"
	"github.com/crowsnest/crowsnest/internal/pause"
	"github.com/crowsnest/crowsnest/ringbuffer"
)

var errPastComplete = errors.New("the past has been read")

// Past reads etcd's own history, on a stream of its own.
func (d *driver) Past(ctx context.Context, after, upTo, maxBytes int64) ([]feed.Record, int64, error) {
	for after < upTo {
		p := &past{store: d.store, after: after, upTo: upTo, maxBytes: maxBytes, account: d.account}
		err := p.read(ctx, d.newWatch())
		p.account.Add(-p.bytes)
		if compacted, ok := errors.AsType[conn.CompactedError](err); ok && compacted.Oldest > after {
			after = compacted.Oldest
			continue
		}
		if !errors.Is(err, errPastComplete) {
			return nil, 0, err
		}
		return p.records.AppendTo(nil, p.records.Start(), p.records.End()), p.after, nil
	}
	return nil, upTo, nil
}

// past holds every change in (after, upTo] that has arrived.
type past struct {
	store           *Store
	after, upTo     int64
	bytes, maxBytes int64
	account         *memory.Account
	records         ringbuffer.Buffer[feed.Record]
}

func (p *past) read(ctx context.Context, w *conn.Watch) error {
	ctx, cancel := context.WithCancel(ctx)
	var wg sync.WaitGroup
	defer wg.Wait()
	defer cancel()
	wg.Go(func() {
		// Progress shows where the past ends. etcd ignores the requests until the stream has caught up.
		var pace feed.Pace
		for again := time.Duration(0); pause.For(ctx, again); w.RequestProgress() {
			_, again = pace.Allow(feed.Need{Wanted: p.upTo}, time.Now())
		}
	})
	w.Previous = true
	return w.Run(ctx, p.after, p.add)
}

func (p *past) add(events []*mvccpb.Event, revision int64) error {
	for _, event := range events {
		r := p.store.change(event)
		switch {
		case r.Revision > p.upTo || r.Revision <= p.after:
		case r.Previous == nil && !r.Created:
			// Compaction took the previous value while we were reading.
			p.forget(r.Revision)
		default:
			p.records.Push(r)
			for p.charge(r.Size()); p.bytes > p.maxBytes || p.bytes > 0 && !p.account.MayGrow(0); {
				p.forget(p.records.At(p.records.Start()).Revision)
			}
		}
	}
	p.account.Budget().Enforce()
	if revision >= p.upTo {
		return errPastComplete
	}
	return nil
}

// forget gives up on everything up to and including the revision.
func (p *past) forget(revision int64) {
	p.after = revision
	for p.records.Len() > 0 && p.records.At(p.records.Start()).Revision <= revision {
		r := p.records.Pop()
		p.charge(-r.Size())
	}
}

func (p *past) charge(bytes int64) {
	p.bytes += bytes
	p.account.Add(bytes)
}
