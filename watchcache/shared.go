package watchcache

import (
	"context"
	"iter"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/crowsnest/crowsnest/internal/ready"
)

// InitialSender sends the initial events of a watch in a way of its own, and returns how many
// entries they stand for. It runs on the watcher's goroutine, and must return when ctx ends.
type InitialSender func(ctx context.Context, entries iter.Seq[*Entry], send func(watch.Event) error) (int, error)

// Shareables yields readable entries as the owners of shared bytes. It is of no use outside this module.
func Shareables(entries iter.Seq[*Entry]) iter.Seq[ready.Object] {
	return func(yield func(ready.Object) bool) {
		for e := range entries {
			if !yield((*shareable)(e)) {
				return
			}
		}
	}
}

type shareable Entry

func (s *shareable) Key() string            { return s.key }
func (s *shareable) Revision() int64        { return s.revision }
func (s *shareable) Decode() runtime.Object { return (*Entry)(s).Object() }
func (s *shareable) Shelf() *ready.Shelf    { return &s.shelf }
func (s *shareable) Confidential() bool     { return s.origin.confidential }

// Weight takes the larger figure, since a value may be stored compressed.
func (s *shareable) Weight() int { return max(int(s.storedSize), (*Entry)(s).unpackedSize()) }

func (s *shareable) Charge(tenant ready.Tenant, size int, lasting bool) ready.Lease {
	l := &lease{origin: s.origin, lasting: lasting}
	l.start(tenant, &s.origin.sharedBytes, size)
	return l
}
