package etcd3

import (
	"context"
	"sync"
	"time"

	"github.com/crowsnest/crowsnest/ringbuffer"
)

const (
	// A feed holds usualReadAhead bytes for its consumer, beyond which gRPC pushes back on etcd.
	// More would only cost memory, unless the consumer is so slow that compaction could overtake
	// it. So one that takes nothing for slowConsumer is given maxReadAhead.
	usualReadAhead = 4 << 20
	maxReadAhead   = 64 << 20
	slowConsumer   = 100 * time.Millisecond
	// maxMergedRecords bounds how long the first of a backlog's changes waits for the last to be decoded.
	maxMergedRecords = 64
)

// batchQueue connects one producer to one consumer. A backlog of changes is merged into larger
// batches, which can be decoded in parallel.
type batchQueue struct {
	filled, drained chan struct{}
	readAhead       int64 // belongs to the producer

	mu      sync.Mutex // guards the fields below
	batches ringbuffer.Buffer[*Batch]
	bytes   int64
	err     error
}

func newBatchQueue() *batchQueue {
	return &batchQueue{filled: make(chan struct{}, 1), drained: make(chan struct{}, 1), readAhead: usualReadAhead}
}

func (q *batchQueue) push(ctx context.Context, batch Batch) error {
	for i := range batch.Records {
		batch.bytes += batch.Records[i].size()
	}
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
	if q.bytes >= q.readAhead {
		return false
	}
	q.bytes += batch.bytes
	if q.batches.Len() > 0 && batch.Kind == Changes {
		last := q.batches.At(q.batches.End() - 1)
		if last.Kind == Changes && (len(batch.Records) == 0 || len(last.Records)+len(batch.Records) <= maxMergedRecords) {
			last.Records = append(last.Records, batch.Records...)
			last.Revision, last.bytes = batch.Revision, last.bytes+batch.bytes
			return true
		}
	}
	q.batches.Push(batch)
	return true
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
