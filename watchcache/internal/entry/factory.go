package entry

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"sync"
	"unsafe"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/internal/compact"
	"github.com/crowsnest/crowsnest/internal/memory"
)

// Config describes the objects of a resource.
type Config struct {
	Resource schema.GroupResource
	NewFunc  func() runtime.Object
	GetAttrs storage.AttrFunc
	// Unpacked keeps objects as they were decoded.
	Unpacked bool
	// Confidential packs each object by itself, so that none outlives its deletion as a part of another.
	Confidential bool
}

// Factory makes the entries of one cache, and counts the memory of those that are live. It is safe
// for concurrent use.
//
// Entries share memory: a base with their siblings, and more with other versions of their key. That
// counts as live while any live entry uses it.
type Factory struct {
	config  Config
	id      resourceType
	packer  *compact.Packer
	names   *nameTable
	account *memory.Account
}

// mispacked holds a resourceType for each cache that has had a packing mismatch, so that the
// caches which follow it do not pack either.
var mispacked sync.Map

type resourceType struct {
	resource schema.GroupResource
	object   reflect.Type
}

// NewFactory returns a factory that charges the tracker. onMismatch is called if packing fails a check.
func NewFactory(config Config, tracker *memory.Tracker, onMismatch func()) *Factory {
	f := &Factory{config: config, id: config.id(), packer: config.newPacker(onMismatch), account: tracker.Open(memory.Entries, nil)}
	f.names = newNameTable(f.account)
	f.config.Unpacked = f.WhyUnpacked() != nil
	return f
}

func (c Config) id() resourceType { return resourceType{c.Resource, reflect.TypeOf(c.NewFunc())} }

func (c Config) newPacker(onMismatch func()) *compact.Packer {
	return compact.NewPacker(func(err error) {
		mispacked.Store(c.id(), true)
		onMismatch()
		klog.Background().Error(err, "Packing failed a check; new objects of this resource stay unpacked. Please report this, and restart with --crowsnest-packing=false", "resource", c.Resource)
	})
}

// WhyUnpacked returns why new objects are held as they were decoded, or nil.
func (f *Factory) WhyUnpacked() error { return f.config.whyUnpacked() }

func (c Config) whyUnpacked() error {
	if _, ok := mispacked.Load(c.id()); ok {
		return errors.New("packing failed a check")
	}
	if c.Unpacked {
		return errors.New("packing is turned off")
	}
	return nil
}

// New makes an entry of obj, which the caller gives up. Without a storedSize, the size of its fields
// stands in. other is nil, or another version of the key to share memory with.
func (f *Factory) New(key string, revision int64, storedSize int, obj runtime.Object, other *Entry) (*Entry, error) {
	if reflect.TypeOf(obj) != f.id.object {
		return nil, fmt.Errorf("the value decodes to %T, not %v", obj, f.id.object)
	}
	object, err := meta.Accessor(obj)
	if err != nil {
		return nil, err
	}
	labels, fields, err := f.config.GetAttrs(obj)
	if err != nil {
		return nil, fmt.Errorf("reading labels and fields: %w", err)
	}

	text := appendText(append(make([]byte, 0, 1024), key...), string(object.GetUID()))
	set := make([]byte, 0, 512)
	text = appendText(text, appendAttributes(set, fields, key, f.names))
	labelsStay := len(labels) > compact.MaxMapLen && holdsLabels(obj, labels)
	if labelsStay {
		text = appendText(text, inObject)
	} else {
		text = appendText(text, appendAttributes(set, labels, key, f.names))
	}
	text = appendValue(appendValue(text, object.GetNamespace(), key), object.GetName(), key)

	e := &Entry{names: f.names, revision: revision}
	if other != nil && other.text == string(text) {
		e.text = other.text
	} else {
		e.text = string(text)
	}
	e.key = e.text[:len(key)]
	switch {
	case labelsStay || f.config.Unpacked:
		e.packed = compact.KeepDecoded(obj)
	case f.config.Confidential:
		e.packed = f.packer.PackAlone(e.identity(), obj)
	case other != nil && other.identity() == e.identity():
		e.packed = f.packer.Pack(e.identity(), obj, other.packed)
	default:
		e.packed = f.packer.Pack(e.identity(), obj, nil)
	}
	e.storedSize = int64(cmp.Or(storedSize, e.packed.ImageSize()))
	return e, nil
}

// holdsLabels reports whether that very map is in obj. An unstructured object makes a new one for each call.
func holdsLabels(obj runtime.Object, labels map[string]string) bool {
	_, unstructured := obj.(runtime.Unstructured)
	return !unstructured && reflect.ValueOf(Meta(obj).GetLabels()).UnsafePointer() == reflect.ValueOf(labels).UnsafePointer()
}

// NewUnreadable makes an entry for a value that could not be decoded.
func NewUnreadable(key string, revision int64, stored []byte, err error) *Entry {
	text := key + blankText
	return &Entry{text: text, key: text[:len(key)], revision: revision, storedSize: int64(len(stored)), unreadable: &unreadable{stored: stored, err: err}}
}

// NewStandalone makes an entry that belongs to no cache, and has no labels or fields. It keeps obj, which the caller gives up.
func NewStandalone(key string, revision int64, obj runtime.Object) *Entry {
	object := Meta(obj)
	text := appendText(appendText(appendText([]byte(key), string(object.GetUID())), ""), "")
	e := &Entry{text: string(appendValue(appendValue(text, object.GetNamespace(), key), object.GetName(), key)), revision: revision, packed: compact.KeepDecoded(obj)}
	e.key = e.text[:len(key)]
	return e
}

// Hold counts an entry, which may be nil, as live.
func (f *Factory) Hold(e *Entry) {
	if e != nil {
		f.account.Add(e.headerSize())
		f.packer.Hold(e.packed)
	}
}

// Release undoes Hold, and returns the bytes that are live no longer. Either entry may be nil.
func (f *Factory) Release(e, successor *Entry) int64 {
	if e == nil {
		return 0
	}
	size := e.headerSize()
	f.account.Add(-size)
	if successor != nil && unsafe.StringData(e.text) == unsafe.StringData(successor.text) {
		size -= e.textSize()
	}
	return size + int64(f.packer.Release(e.packed))
}

// PackedBytes is the part of the live entries' memory that the tracker does not have.
func (f *Factory) PackedBytes() int64 { return int64(f.packer.Size()) }

// DropUnusedBases lets go of what no live entry uses.
func (f *Factory) DropUnusedBases() { f.packer.DropUnused() }
