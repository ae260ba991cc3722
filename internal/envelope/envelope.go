// Package envelope takes encoded lists apart and puts them together, without decoding an item.
//
// The envelope of a list is all of it but the items. It is read from the same list, encoded without any.
package envelope

import "errors"

var (
	// ErrIncomplete is for the start of a list, whose end is yet to be written, or whose encoder failed.
	ErrIncomplete = errors.New("the encoded list is incomplete")
	// ErrLayout is for a list that has its items in another place than is usual, as some formats do.
	// It shows in the empty list, or else in the first that has an item.
	ErrLayout = errors.New("the encoded list has an unknown layout")
	// ErrShape is for a list that is not one envelope around items that stand for themselves.
	ErrShape = errors.New("the encoded list has an unknown shape")
)

// Envelope is what surrounds the items of one list, in one encoding.
type Envelope interface {
	// Head returns what precedes items that take size bytes together.
	Head(size int64) []byte
	// NeedsSize reports whether Head depends on its argument.
	NeedsSize() bool
	// Separator stands between two items.
	Separator() string
	// Tail follows the items.
	Tail() []byte
	// Items returns the items of a list, as parts of it. The list must have this very envelope.
	Items(list []byte) ([][]byte, error)
}
