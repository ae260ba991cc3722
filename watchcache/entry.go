package watchcache

import (
	"fmt"
	"reflect"
	"strconv"
	"sync/atomic"
	"unique"
	"unsafe"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/internal/compact"
	"github.com/crowsnest/crowsnest/internal/ready"
)

// Entry is one key at one revision. Apart from its forms and its shelf, it never changes.
type Entry struct {
	body
	revision int64
	// restamped is set if the packed object carries an earlier revision than the entry.
	restamped bool
	forms     atomic.Pointer[form]
	shelf     ready.Shelf
}

// body is what an entry shares with the one that stands for it in a DELETED event.
type body struct {
	origin *origin
	key    string
	// identity is the namespace, name and UID, which selectors and consumers need without unpacking.
	identity   string
	labels     unique.Handle[attributes]
	fields     attributes
	packed     compact.Packed
	unreadable *unreadable // if set, there is no object
	storedSize int32
}

// unreadable is a stored value that could not be made an object, kept for another try.
type unreadable struct {
	stored []byte
	err    error
}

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
	e := &Entry{revision: revision, body: body{origin: c.origin, storedSize: int32(storedSize)}}
	buf := appendAttributes(make([]byte, 0, 1024), labels)
	e.labels = unique.Make(attributes(buf))

	// The entry's own strings share one allocation.
	buf = append(buf[:0], key...)
	buf = appendText(appendText(appendText(buf, object.GetNamespace()), object.GetName()), string(object.GetUID()))
	fieldsAt := len(buf)
	text := string(appendAttributes(buf, fields))
	e.key, e.identity, e.fields = text[:len(key)], text[len(key):fieldsAt], attributes(text[fieldsAt:])

	e.packed = c.packer.Pack(e.key, obj)
	return e, nil
}

// NewUnreadable makes an entry for a value that could not be decoded. Requests that cover its
// key fail until it is replaced, deleted or healed.
func (c *Cache) NewUnreadable(key string, revision int64, stored []byte, err error) *Entry {
	return &Entry{revision: revision, body: body{
		origin:     c.origin,
		key:        key,
		labels:     unique.Make(attributes("")),
		unreadable: &unreadable{stored: stored, err: err},
		storedSize: int32(len(stored)),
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
	obj := e.packed.Unpack()
	if e.restamped {
		accessor(obj).SetResourceVersion(e.resourceVersion())
	}
	return obj
}

func (e *Entry) resourceVersion() string { return strconv.FormatInt(e.revision, 10) }

func (e *Entry) names() (namespace, name, uid string) {
	namespace, rest := cutText(e.identity)
	name, rest = cutText(rest)
	uid, _ = cutText(rest)
	return namespace, name, uid
}

// at returns the same object under a later revision.
func (e *Entry) at(revision int64) *Entry {
	return &Entry{body: e.body, revision: revision, restamped: true}
}

// size is the memory that the entry holds, without its forms. Labels count in full, although
// entries with equal labels share them. A nil entry holds none.
func (e *Entry) size() int64 {
	if e == nil {
		return 0
	}
	size := int(unsafe.Sizeof(*e)) + len(e.key) + len(e.identity) + len(e.fields) + len(e.labels.Value())
	if e.unreadable != nil {
		return int64(size + len(e.unreadable.stored))
	}
	return int64(size + e.packed.Size())
}
