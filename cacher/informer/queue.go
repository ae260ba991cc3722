package informer

import (
	"slices"

	"github.com/crowsnest/crowsnest/cacher/internal/reflector"
)

const (
	// maxBacklog is how many bytes a handler may fall behind before it skips states.
	maxBacklog = 64 << 20
	// notificationBytes is roughly what one takes, without its items.
	notificationBytes = 80
)

// notification is one call of a handler. The zero value is none, and stands for the end of the initial list.
type notification struct {
	reflector.Change[item]
	// deletedAt is the revision of a deletion, or 0 if that was missed.
	deletedAt int64
	initial   bool
}

// bytes counts only the old state, as the store or a later notification has the new one.
func (n notification) bytes() int64 { return notificationBytes + n.Old.entry.Bytes() }

// queue is what a handler has yet to be told. When that passes the limit, each object's notifications are merged
// into one, which is what a new list would have made of them. So it holds the limit, or two states of each object.
type queue struct {
	limit   int64
	pending []notification
	// merged is what bytes was after the last merge, until the queue has been empty.
	bytes, merged int64
}

func (q *queue) push(n notification) {
	q.pending, q.bytes = append(q.pending, n), q.bytes+n.bytes()
	if q.bytes > max(q.limit, 2*q.merged) {
		q.merge()
	}
}

func (q *queue) pop() (n notification, ok bool) {
	if len(q.pending) == 0 {
		*q = queue{limit: q.limit}
		return n, false
	}
	n, q.pending[0] = q.pending[0], n
	q.pending, q.bytes = q.pending[1:], q.bytes-n.bytes()
	return n, true
}

func (q *queue) merge() {
	var merged []notification
	places := map[string]int{}
	for _, n := range q.pending {
		if at, seen := places[n.Key]; seen {
			merged[at].New, merged[at].deletedAt = n.New, 0
		} else {
			places[n.Key], merged = len(merged), append(merged, n)
		}
	}
	q.pending = slices.DeleteFunc(merged, func(n notification) bool { return n.Key != "" && !n.Old.exists() && !n.New.exists() })
	q.bytes = 0
	for _, n := range q.pending {
		q.bytes += n.bytes()
	}
	q.merged = q.bytes
}
