package etcd3

import (
	"context"
	"errors"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/crowsnest/crowsnest/internal/ledger"
	"github.com/crowsnest/crowsnest/internal/pause"
	"github.com/crowsnest/crowsnest/ringbuffer"
)

// pastProgressInterval paces the progress requests that find the end of a past. etcd ignores
// them until the stream has caught up.
const pastProgressInterval = 20 * time.Millisecond

var errPastComplete = errors.New("the past has been read")

// Past reads the changes in (after, upTo] from etcd's own history, with their previous values,
// on a stream of its own. It keeps the latest whole revisions that etcd still has and that fit
// in maxBytes and in the feed's account, and returns the revision after which the records are complete.
func (f *Feed) Past(ctx context.Context, after, upTo, maxBytes int64) ([]Record, int64, error) {
	for after < upTo {
		p := &past{store: f.store, after: after, upTo: upTo, maxBytes: maxBytes, account: f.queue.account}
		err := p.read(ctx, &f.watch)
		p.account.Add(-p.bytes)
		if compacted, ok := errors.AsType[compactedError](err); ok && compacted.oldest > after {
			after = compacted.oldest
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
	account         *ledger.Account
	records         ringbuffer.Buffer[Record]
}

func (p *past) read(ctx context.Context, like *rangeWatch) error {
	w := &rangeWatch{cluster: like.cluster, line: like.line, keys: like.keys, wholeResponse: like.wholeResponse, previous: true}
	ctx, cancel := context.WithCancel(ctx)
	var wg sync.WaitGroup
	defer wg.Wait()
	defer cancel()
	wg.Go(func() {
		for pause.For(ctx, pastProgressInterval) {
			w.progress.request()
		}
	})
	return w.run(ctx, p.after, p.add)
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
			for p.charge(r.size()); p.bytes > p.maxBytes || p.bytes > 0 && !p.account.MayGrow(0); {
				p.forget(p.records.At(p.records.Start()).Revision)
			}
		}
	}
	p.account.Ledger().Settle()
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
		p.charge(-r.size())
	}
}

func (p *past) charge(bytes int64) {
	p.bytes += bytes
	p.account.Add(bytes)
}
