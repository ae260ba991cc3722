package feed

import (
	"context"
	"slices"
	"time"
)

const (
	// A feed holds usualReadAhead bytes for its consumer, beyond which it pushes back on the store.
	// More would only cost memory, unless the consumer is so slow that compaction could overtake
	// it. So one that takes nothing for slowConsumer is given maxReadAhead. Beyond one message, either
	// needs room in the budget.
	usualReadAhead = 4 << 20
	maxReadAhead   = 64 << 20
	slowConsumer   = 100 * time.Millisecond
	// maxMergedRecords bounds how long the first of a backlog's changes waits for the last to be decoded.
	maxMergedRecords = 64
	// maxMessageBytes keeps a backlog of large values from reaching history faster than watchers can follow.
	maxMessageBytes = 1 << 20
)

// push queues and charges the message, cut into several if it is large. It takes the records out of it, so
// that those which have been dealt with are not kept alive by those that wait.
func (f *Feed) push(ctx context.Context, message Message) error {
	waiting := sizeOf(message.Records)
	f.Account.Add(waiting)
	for rest := message.Records; ; {
		part := message
		if n := firstCut(rest, message.Kind == Changes); n < len(message.Records) {
			part.Records = slices.Clone(rest[:n])
			if clear(rest[:n]); n < len(rest) && message.Kind == Changes {
				part.Revision = part.Records[n-1].Revision
			}
		}
		part.bytes = sizeOf(part.Records)
		rest = rest[len(part.Records):]
		if err := f.pushPart(ctx, part); err != nil {
			f.Account.Add(-waiting)
			return err
		}
		// Only now, so that the part does not wait for other caches to evict.
		f.Account.Budget().Enforce()
		if waiting -= part.bytes; len(rest) == 0 {
			return nil
		}
	}
}

// firstCut returns how many of the records make the next message. Changes are cut between revisions.
func firstCut(records []Record, wholeRevisions bool) int {
	var bytes int64
	for i := range records {
		if bytes >= maxMessageBytes && (!wholeRevisions || records[i].Revision != records[i-1].Revision) {
			return i
		}
		bytes += records[i].Size()
	}
	return len(records)
}

func (f *Feed) pushPart(ctx context.Context, message Message) error {
	for !f.tryPush(&message) {
		select {
		case <-f.drained:
		case <-time.After(slowConsumer):
			f.readAhead = maxReadAhead
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	f.pushed.Send()
	return nil
}

// tryPush merges a backlog of changes into larger messages, which can be decoded in parallel.
func (f *Feed) tryPush(message *Message) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.queued >= f.readAhead || f.queued > 0 && !f.Account.MayGrow(0) {
		return false
	}
	f.queued += message.bytes
	if f.messages.Len() > 0 && message.Kind == Changes {
		last := f.messages.At(f.messages.End() - 1)
		if last.Kind == Changes && (len(message.Records) == 0 || len(last.Records)+len(message.Records) <= maxMergedRecords && last.bytes < maxMessageBytes) {
			last.Records = append(last.Records, message.Records...)
			last.Revision, last.bytes = message.Revision, last.bytes+message.bytes
			return true
		}
	}
	f.messages.Push(message)
	return true
}

func (f *Feed) pop() (Message, error) {
	for {
		f.mu.Lock()
		if f.messages.Len() > 0 {
			message := f.messages.Pop()
			f.queued -= message.bytes
			f.mu.Unlock()
			f.drained.Send()
			return *message, nil
		}
		err := f.err
		f.mu.Unlock()
		if err != nil {
			return Message{}, err
		}
		<-f.pushed
	}
}
