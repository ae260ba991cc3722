// Package envelope takes encoded lists apart and puts them together, without decoding an item.
//
// The envelope of a list is all of it but the items. It is read from the same list, encoded without any.
// The rows of a Table count as its items.
package envelope

import (
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/runtime"
)

var (
	// ErrIncomplete is for the start of a list whose encoder failed.
	ErrIncomplete = errors.New("the encoded list is incomplete")
	// ErrLayout is for a list that has its items in another place than is usual.
	// It shows in the empty list, or else in the first that has an item.
	ErrLayout = errors.New("the encoded list has an unknown layout")
	// ErrShape is for a list that is not one envelope around items that stand for themselves.
	ErrShape = errors.New("the encoded list has an unknown shape")

	errNoPlace       = fmt.Errorf("%w: it has no empty member called items or rows", ErrLayout)
	errOtherEnvelope = fmt.Errorf("%w: its envelope depends on its items", ErrShape)
)

// These name the member that has the items.
const (
	itemsMember = "items"
	rowsMember  = "rows"
)

// Envelope is what surrounds the items of one list, in one encoding. A list has at least one.
type Envelope interface {
	// Head returns what precedes count items, which take size bytes with their separators.
	Head(count int, size int64) []byte
	// Tail follows the items.
	Tail() []byte
	// Items returns the items of a list, as parts of it. The list must have this very envelope.
	Items(list []byte) ([][]byte, error)
	Traits() Traits
}

// Traits describes an Envelope.
type Traits struct {
	// Separator stands between two items.
	Separator string
	// NeedsSize is set if Head depends on the size.
	NeedsSize bool
	// Table is set if the items are rows, and Indented for JSON with line breaks.
	Table, Indented bool
}

// Read returns the envelope of an empty list.
func Read(mediaType string, empty []byte) (Envelope, error) {
	switch mediaType {
	case runtime.ContentTypeJSON:
		return readJSON(empty)
	case runtime.ContentTypeYAML:
		return readYAML(empty)
	case runtime.ContentTypeProtobuf:
		return readProtobuf(empty)
	case runtime.ContentTypeCBOR:
		return readCBOR(empty)
	}
	return nil, fmt.Errorf("%w: its media type is %q", ErrLayout, mediaType)
}
