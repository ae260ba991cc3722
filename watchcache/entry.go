package watchcache

import (
	"fmt"
	"reflect"
	"strconv"
	"sync/atomic"
	"unsafe"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/internal/compact"
	"github.com/crowsnest/crowsnest/internal/ready"
)

// Entry is one key at one revision. What it stands for never changes.
//
// A server may hold millions, and the fields fill their size class.
type Entry struct {
	body
	// restamped is set if the packed object carries an earlier revision than the entry.
	restamped  bool
	storedSize int32
	revision   int64
	// packed is replaced when the object is repacked.
	packed atomic.Pointer[compact.Packed]
	forms  atomic.Pointer[form]
	shelf  ready.Shelf
}

// body is what an entry shares with the one that stands for it in a DELETED event.
type body struct {
	origin *origin
	// text is all that selectors and consumers need without unpacking: the key, the UID, the fields,
	// the labels, the namespace and the name. Versions of a key share it while it stays the same.
	text       string
	key        string      // the start of text
	unreadable *unreadable // if set, there is no object
}

// unreadable is a stored value that could not be made an object, kept for another try.
type unreadable struct {
	stored []byte
	err    error
}

// blankText follows the key in the text of an entry without an object.
const blankText = "\x00\x00\x00\x00\x00"

// NewEntry makes an entry of obj, which the caller gives up. It is safe for concurrent use.
func (c *Cache) NewEntry(key string, revision int64, storedSize int, obj runtime.Object) (*Entry, error) {
	if reflect.TypeOf(obj) != c.objectType {
		return nil, fmt.Errorf("the value decodes to %T, not %v", obj, c.objectType)
	}
	object, err := meta.Accessor(obj)
	if err != nil {
		return nil, err
	}
	labels, fields, err := c.config.GetAttrs(obj)
	if err != nil {
		return nil, fmt.Errorf("reading labels and fields: %w", err)
	}
	text := appendText(append(make([]byte, 0, 1024), key...), string(object.GetUID()))
	set := make([]byte, 0, 512)
	text = appendText(text, appendAttributes(set, fields, key, &c.origin.names))
	labelsStay := len(labels) > compact.MaxMapLen && holdsLabels(obj, labels)
	if labelsStay {
		text = appendText(text, inObject)
	} else {
		text = appendText(text, appendAttributes(set, labels, key, &c.origin.names))
	}
	text = appendValue(appendValue(text, object.GetNamespace(), key), object.GetName(), key)

	e := &Entry{body: body{origin: c.origin}, revision: revision, storedSize: int32(storedSize)}
	var other *Entry // another version, whichever is the earlier
	if s := c.Snapshot(); s != nil {
		other = s.Get(key)
	}
	if other != nil && other.text == string(text) {
		e.text = other.text
	} else {
		e.text = string(text)
	}
	e.key = e.text[:len(key)]
	if labelsStay {
		e.packed.Store(compact.Keep(obj))
	} else {
		e.packed.Store(c.pack(e, obj, other))
	}
	return e, nil
}

// holdsLabels reports whether that very map is in obj. An unstructured object makes a new one for each call.
func holdsLabels(obj runtime.Object, labels map[string]string) bool {
	_, unstructured := obj.(runtime.Unstructured)
	return !unstructured && reflect.ValueOf(accessor(obj).GetLabels()).UnsafePointer() == reflect.ValueOf(labels).UnsafePointer()
}

// NewUnreadable makes an entry for a value that could not be decoded. Requests that cover its
// key fail until it is replaced, deleted or healed.
func (c *Cache) NewUnreadable(key string, revision int64, stored []byte, err error) *Entry {
	text := key + blankText
	return &Entry{revision: revision, storedSize: int32(len(stored)), body: body{
		origin:     c.origin,
		text:       text,
		key:        text[:len(key)],
		unreadable: &unreadable{stored: stored, err: err},
	}}
}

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

// Object returns a new copy of the object, which the caller owns. The entry must be readable.
func (e *Entry) Object() runtime.Object {
	obj := e.packed.Load().Unpack(e.identity())
	if e.restamped {
		accessor(obj).SetResourceVersion(e.resourceVersion())
	}
	return obj
}

// view returns the object for reading only, and the heap that it takes beside the entry. That is
// none for an object that is not packed.
func (e *Entry) view() (obj runtime.Object, size int) {
	if e.restamped {
		return e.Object(), e.unpackedSize()
	}
	return e.packed.Load().View(e.identity())
}

// unpackedSize estimates, from above, the heap that a result of Object takes.
func (e *Entry) unpackedSize() int {
	if e.unreadable != nil {
		return 0
	}
	return e.packed.Load().UnpackedSize()
}

func (e *Entry) resourceVersion() string { return strconv.FormatInt(e.revision, 10) }

// identity is the key and the UID.
func (e *Entry) identity() string {
	_, rest := cutText(e.text[len(e.key):])
	return e.text[:len(e.text)-len(rest)]
}

func (e *Entry) fields() attributes {
	_, rest := cutText(e.text[len(e.key):])
	set, _ := cutText(rest)
	return attributes{set: set, key: e.key, names: &e.origin.names}
}

func (e *Entry) labels() attributes {
	_, rest := cutText(e.text[len(e.key):])
	_, rest = cutText(rest)
	set, _ := cutText(rest)
	if set == inObject {
		kept, _ := e.packed.Load().View("")
		return attributes{held: accessor(kept).GetLabels()}
	}
	return attributes{set: set, key: e.key, names: &e.origin.names}
}

func (e *Entry) names() (namespace, name, uid string) {
	uid, rest := cutText(e.text[len(e.key):])
	_, rest = cutText(rest)
	_, rest = cutText(rest)
	namespace, rest = cutValue(rest, e.key)
	name, _ = cutValue(rest, e.key)
	return namespace, name, uid
}

// at returns the same object under a later revision.
func (e *Entry) at(revision int64) *Entry {
	later := &Entry{body: e.body, revision: revision, storedSize: e.storedSize, restamped: true}
	later.packed.Store(e.packed.Load())
	return later
}

// size is the memory that the entry keeps alive, without its forms, and without a base that live
// objects use. It changes when the last of those goes, or the entry is repacked. A nil entry has none.
func (e *Entry) size() int64 {
	if e == nil {
		return 0
	}
	return e.shellSize() + int64(e.packed.Load().Size())
}

var entrySize = int64(compact.AllocSize(int(unsafe.Sizeof(Entry{}))))

// shellSize leaves out the packed object.
func (e *Entry) shellSize() int64 {
	size := entrySize + e.textSize()
	if e.unreadable != nil {
		size += int64(unsafe.Sizeof(unreadable{})) + int64(compact.AllocSize(len(e.unreadable.stored)))
	}
	return size
}

func (e *Entry) textSize() int64 { return int64(compact.AllocSize(len(e.text))) }

func (e *Entry) sharesText(other *Entry) bool {
	return other != nil && unsafe.StringData(e.text) == unsafe.StringData(other.text)
}
