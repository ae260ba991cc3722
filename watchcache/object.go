package watchcache

import (
	"io"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crowsnest/crowsnest/internal/ready"
)

// eventObject is the object in an ADDED, MODIFIED or DELETED event. Each delivery has its own,
// so nothing that a consumer does to it reaches the cache or another consumer.
type eventObject struct {
	entry    *Entry
	previous *Entry
	// voided is the watcher's, or nil. See Watcher.empty.
	voided *atomic.Bool
	// group has the frames of an initial event, at the entry's place in it.
	group *ready.Group
	place int
	// own backs the metadata methods that the entry cannot answer.
	own atomic.Pointer[ownCopy]
}

type ownCopy struct {
	object runtime.Object
	// edited is set by the setters. From then on the shared frames no longer describe the object.
	edited bool
}

var (
	_ runtime.Object          = (*eventObject)(nil)
	_ runtime.CacheableObject = (*eventObject)(nil)
	_ metav1.Object           = (*eventObject)(nil)
)

// CacheEncode implements runtime.CacheableObject.
func (o *eventObject) CacheEncode(id runtime.Identifier, encode func(runtime.Object, io.Writer) error, w io.Writer) error {
	if o.voided != nil && o.voided.Load() {
		return errTooSlow
	}
	if o.edited() {
		return encode(o.GetObject(), w)
	}
	if o.group != nil && !isTable(id) {
		return o.group.CacheEncode(o.place, id, encode, w)
	}
	return o.entry.writeFrame(id, func(w io.Writer) error { return encode(o.GetObject(), w) }, w)
}

// GetObject implements runtime.CacheableObject. The caller owns the result.
func (o *eventObject) GetObject() runtime.Object {
	if o.edited() {
		return o.own.Load().object.DeepCopyObject()
	}
	return o.entry.Object()
}

// Previous returns a copy of the object as it was before a MODIFIED event, and otherwise nil.
func (o *eventObject) Previous() runtime.Object {
	if o.previous == nil {
		return nil
	}
	return o.previous.Object()
}

// DeepCopyObject implements runtime.Object.
func (o *eventObject) DeepCopyObject() runtime.Object {
	clone := &eventObject{entry: o.entry, previous: o.previous, voided: o.voided}
	if o.edited() {
		clone.own.Store(&ownCopy{object: o.GetObject(), edited: true})
	}
	return clone
}

// GetObjectKind implements runtime.Object.
func (o *eventObject) GetObjectKind() schema.ObjectKind { return o }

func (o *eventObject) GroupVersionKind() schema.GroupVersionKind {
	return o.copy().object.GetObjectKind().GroupVersionKind()
}

func (o *eventObject) SetGroupVersionKind(kind schema.GroupVersionKind) {
	o.edit()
	o.copy().object.GetObjectKind().SetGroupVersionKind(kind)
}

func (o *eventObject) edited() bool {
	own := o.own.Load()
	return own != nil && own.edited
}

func (o *eventObject) copy() *ownCopy {
	if o.own.Load() == nil {
		o.own.CompareAndSwap(nil, &ownCopy{object: o.GetObject()})
	}
	return o.own.Load()
}

func (o *eventObject) view() metav1.Object { return accessor(o.copy().object) }

func (o *eventObject) edit() metav1.Object {
	o.copy().edited = true
	return o.view()
}

// accessor is for objects that came out of an entry, where NewEntry has checked for metadata.
func accessor(obj runtime.Object) metav1.Object {
	object, err := meta.Accessor(obj)
	if err != nil {
		panic(err)
	}
	return object
}
