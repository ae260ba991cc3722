package feed

import (
	"context"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/internal/apilist"
)

// Selector is a Source that can hand over the objects of a list one by one.
type Selector interface {
	// Select is GetList, but leaves it to the selection how to hold the objects. It may hang in a codec.
	Select(ctx context.Context, key string, opts storage.ListOptions, into Selection) (apilist.End, error)
}

// Selection gathers the objects of one list, in key order.
type Selection interface {
	// Recall is offered each record first. It reports whether it has dealt with the record without having it decoded, predicate and all.
	Recall(Record) bool
	// Add takes over a record's object, which matches the predicate.
	Add(context.Context, Record, runtime.Object) error
	Len() int
	// Reset is for a list that starts over.
	Reset()
}
