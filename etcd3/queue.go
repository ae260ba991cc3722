package etcd3

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/crowsnest/crowsnest/internal/ledger"
	"github.com/crowsnest/crowsnest/ringbuffer"
)

const (
	// A feed holds usualReadAhead bytes for its consumer, beyond which gRPC pushes back on etcd.
	// More would only cost memory, unless the consumer is so slow that compaction could overtake
	// it. So one that takes nothing for slowConsumer is given maxReadAhead. Beyond one batch, either
	// needs room in the ledger.
	usualReadAhead = 4 << 20
	maxReadAhead   = 64 << 20
	slowConsumer   = 100 * time.Millisecond
	// maxMergedRecords bounds how long the first of a backlog's changes waits for the last to be decoded.
	maxMergedRecords = 64
	// maxBatchBytes keeps a backlog of large values from reaching history faster than watchers can follow.
	maxBatchBytes = 1 << 20
)

// batchQueue connects one producer to one consumer. A backlog of changes is merged into larger
// batches, which can be decoded in parallel.
type batchQueue struct {
	filled, drained chan struct{}
	readAhead       int64 // belongs to the producer
	// account is charged for a batch by push. Whoever pops it takes that away again.
	account *ledger.Account

	mu      sync.Mutex // guards the fields below
	batches ringbuffer.Buffer[*Batch]
	bytes   int64
	err     error
}

func newBatchQueue(account *ledger.Account) *batchQueue {
	return &batchQueue{account: account, filled: make(chan struct{}, 1), drained: make(chan struct{}, 1), readAhead: usualReadAhead}
}

// push queues the batch, cut into several if it is large. It takes the records out of it, so that
// those which have been dealt with are not kept alive by those that wait.
func (q *batchQueue) push(ctx context.Context, batch Batch) error {
	waiting := sizeOf(batch.Records)
	q.account.Add(waiting)
	for rest := batch.Records; ; {
		part := batch
		if n := firstCut(rest, batch.Kind == Changes); n < len(batch.Records) {
			part.Records = slices.Clone(rest[:n])
			if clear(rest[:n]); n < len(rest) && batch.Kind == Changes {
				part.Revision = part.Records[n-1].Revision
			}
		}
		part.bytes = sizeOf(part.Records)
		rest = rest[len(part.Records):]
		if err := q.pushPart(ctx, part); err != nil {
			q.account.Add(-waiting)
			return err
		}
		// Only now, so that the part does not wait for other caches to give way.
		q.account.Ledger().Settle()
		if waiting -= part.bytes; len(rest) == 0 {
			return nil
		}
	}
}

// firstCut returns how many of the records make the next batch. Changes are cut between revisions.
func firstCut(records []Record, wholeRevisions bool) int {
	var bytes int64
	for i := range records {
		if bytes >= maxBatchBytes && (!wholeRevisions || records[i].Revision != records[i-1].Revision) {
			return i
		}
		bytes += records[i].size()
	}
	return len(records)
}

func (q *batchQueue) pushPart(ctx context.Context, batch Batch) error {
	for !q.tryPush(&batch) {
		select {
		case <-q.drained:
		case <-time.After(slowConsumer):
			q.readAhead = maxReadAhead
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	signal(q.filled)
	return nil
}

func (q *batchQueue) tryPush(batch *Batch) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.bytes >= q.readAhead || q.bytes > 0 && !q.account.MayGrow(0) {
		return false
	}
	q.bytes += batch.bytes
	if q.batches.Len() > 0 && batch.Kind == Changes {
		last := q.batches.At(q.batches.End() - 1)
		if last.Kind == Changes && (len(batch.Records) == 0 || len(last.Records)+len(batch.Records) <= maxMergedRecords && last.bytes < maxBatchBytes) {
			last.Records = append(last.Records, batch.Records...)
			last.Revision, last.bytes = batch.Revision, last.bytes+batch.bytes
			return true
		}
	}
	q.batches.Push(batch)
	return true
}

// discard drops what is queued, once the producer has ended.
func (q *batchQueue) discard() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.account.Add(-q.bytes)
	q.batches, q.bytes = ringbuffer.Buffer[*Batch]{}, 0
}

// close makes pop return err once the queue is empty.
func (q *batchQueue) close(err error) {
	q.mu.Lock()
	q.err = err
	q.mu.Unlock()
	signal(q.filled)
}

func (q *batchQueue) pop() (Batch, error) {
	for {
		q.mu.Lock()
		if q.batches.Len() > 0 {
			batch := q.batches.Pop()
			q.bytes -= batch.bytes
			q.mu.Unlock()
			signal(q.drained)
			return *batch, nil
		}
		err := q.err
		q.mu.Unlock()
		if err != nil {
			return Batch{}, err
		}
		<-q.filled
	}
}
