// Package entry holds one version of one object, packed, with what selectors need of it.
package entry

import (
	"iter"
	"unsafe"

	"github.com/cespare/xxhash/v2"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/internal/compact"
	"github.com/crowsnest/crowsnest/internal/encoded"
)

// Entry is one key at one revision. It never changes.
//
// A server may hold millions, and the fields fill their size class.
type Entry struct {
	// text is all that selectors and consumers need without unpacking: the key, the UID, the fields,
	// the labels, the namespace and the name. Versions of a key share it while it stays the same.
	text  string
	key   string // the start of text
	names *nameTable
	// One of these is set.
	packed     *compact.Packed
	unreadable *unreadable

	revision, storedSize int64
	slot                 encoded.Slot
}

// unreadable is a stored value that could not be made an object, kept for another try.
type unreadable struct {
	stored []byte
	err    error
}

// blankText follows the key in the text of an entry that no selector looks at.
const blankText = "\x00\x00\x00\x00\x00"

// structSize is the heap of an Entry without what it points to.
var structSize = int64(compact.AllocSize(int(unsafe.Sizeof(Entry{}))))

// Pivot stands for a key in a search, and is of no other use.
func Pivot(key string) *Entry { return &Entry{key: key} }

// Key is the entry's storage key.
func (e *Entry) Key() string { return e.key }

// Revision is the revision at which the key was last written.
func (e *Entry) Revision() int64 { return e.revision }

// Unreadable returns the stored value and why it could not be decoded, or nothing if it could.
func (e *Entry) Unreadable() ([]byte, error) {
	if e.unreadable == nil {
		return nil, nil
	}
	return e.unreadable.stored, e.unreadable.err
}

// StoredSize is the length of the value in storage.
func (e *Entry) StoredSize() int64 { return e.storedSize }

// Readable is false for a value that could not be decoded. Requests that cover its key fail until
// it is replaced, deleted or healed.
func (e *Entry) Readable() bool { return e.unreadable == nil }

// Object returns a new copy of the object, which the caller owns. The entry must be readable.
func (e *Entry) Object() runtime.Object { return e.packed.Unpack(e.identity()) }

// View is Object for a caller that only reads it.
func (e *Entry) View() runtime.Object {
	obj, _ := e.packed.View(e.identity())
	return obj
}

// Slot implements encoded.Object.
func (e *Entry) Slot() *encoded.Slot { return &e.slot }

// Weight implements encoded.Object. It takes the larger figure, since a value may be stored compressed.
func (e *Entry) Weight() int { return max(int(e.storedSize), e.packed.UnpackedSize()) }

// Labels and Fields answer selectors, and allocate nothing.
func (e *Entry) Labels() labels.Labels { return (*entryLabels)(e) }
func (e *Entry) Fields() fields.Fields { return (*entryFields)(e) }

// identity is the key and the UID.
func (e *Entry) identity() string {
	_, rest := cutText(e.text[len(e.key):])
	return e.text[:len(e.text)-len(rest)]
}

func (e *Entry) fields() attributes {
	_, rest := cutText(e.text[len(e.key):])
	set, _ := cutText(rest)
	return attributes{set: set, key: e.key, names: e.names}
}

func (e *Entry) labels() attributes {
	_, rest := cutText(e.text[len(e.key):])
	_, rest = cutText(rest)
	set, _ := cutText(rest)
	if set == inObject {
		kept, _ := e.packed.View("")
		return attributes{held: Meta(kept).GetLabels()}
	}
	return attributes{set: set, key: e.key, names: e.names}
}

// Names needs no unpacking.
func (e *Entry) Names() (namespace, name, uid string) {
	uid, rest := cutText(e.text[len(e.key):])
	_, rest = cutText(rest)
	_, rest = cutText(rest)
	namespace, rest = cutValue(rest, e.key)
	name, _ = cutValue(rest, e.key)
	return namespace, name, uid
}

// Digest covers the key, the UID, the revision and the decoded object. A nil entry has none.
//
// A revision does not say which history it belongs to, but the content at it does. The digest of a set
// of entries is the sum of theirs, so it follows each change at no cost, and every replica of one
// binary comes to the same. It is no defence against forgery.
func (e *Entry) Digest() uint64 {
	if e == nil {
		return 0
	}
	const odd = 0x9e3779b97f4a7c15
	sum := xxhash.Sum64String(e.identity())
	content := uint64(e.storedSize) << 32
	if e.unreadable == nil {
		content |= uint64(e.packed.Checksum())
	}
	for _, word := range [...]uint64{uint64(e.revision), content} {
		sum = (sum ^ word) * odd
		sum ^= sum >> 32
	}
	return sum
}

// Bytes is the memory that the entry keeps alive, without a base that live objects use. A nil entry has none.
func (e *Entry) Bytes() int64 {
	if e == nil {
		return 0
	}
	return e.headerSize() + int64(e.packed.Size())
}

// MaxBytes is the most that the entries may come to keep alive, once their siblings have gone. They
// are versions of one key, and either may be nil.
func MaxBytes(a, b *Entry) int64 {
	most := a.Bytes() + b.Bytes()
	for _, e := range [...]*Entry{a, b} {
		if e != nil {
			most = max(most, e.storedSize)
		}
	}
	return most
}

// headerSize leaves out the packed object.
func (e *Entry) headerSize() int64 {
	size := structSize + e.textSize()
	if e.unreadable != nil {
		size += int64(unsafe.Sizeof(unreadable{})) + int64(compact.AllocSize(len(e.unreadable.stored)))
	}
	return size
}

func (e *Entry) textSize() int64 { return int64(compact.AllocSize(len(e.text))) }

// Meta is for objects that came out of an entry, and so have metadata.
func Meta(obj runtime.Object) metav1.Object {
	object, err := meta.Accessor(obj)
	if err != nil {
		panic(err)
	}
	return object
}

// Failures yields the key and error of each entry that is unreadable.
func Failures(entries iter.Seq[*Entry]) iter.Seq2[string, error] {
	return func(yield func(string, error) bool) {
		for e := range entries {
			if e.unreadable != nil && !yield(e.key, e.unreadable.err) {
				return
			}
		}
	}
}

// Objects yields readable entries as the store of encoded bytes takes them.
func Objects(entries iter.Seq[*Entry]) iter.Seq[encoded.Object] {
	return func(yield func(encoded.Object) bool) {
		entries(func(e *Entry) bool { return yield(e) })
	}
}
