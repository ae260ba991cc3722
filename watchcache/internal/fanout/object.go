package fanout

import (
	"cmp"
	"io"
	"strconv"
	"sync/atomic"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/crowsnest/crowsnest/internal/encoded"
	"github.com/crowsnest/crowsnest/internal/upstream"
	"github.com/crowsnest/crowsnest/watchcache/internal/entry"
	"github.com/crowsnest/crowsnest/watchcache/internal/history"
	"github.com/crowsnest/crowsnest/watchcache/internal/selector"
)

// delivery is an event as the watchers with one selector see it. The zero value is no event.
type delivery struct {
	kind      watch.EventType
	entry     *entry.Entry
	deletedAt int64
	bytes     int64 // that it may keep alive
}

func deliveryOf(ev *history.Event, sel *selector.Selector) (d delivery) {
	switch was, is := sel.Matches(ev.Before), sel.Matches(ev.After); {
	case was && is:
		d = delivery{kind: watch.Modified, entry: ev.After}
	case is:
		d = delivery{kind: watch.Added, entry: ev.After}
	case was:
		d = delivery{kind: watch.Deleted, entry: ev.Before, deletedAt: ev.Revision}
	}
	d.bytes = entry.MaxBytes(d.entry, nil)
	return d
}

func (d delivery) eventFor(w *Watcher) watch.Event {
	return watch.Event{Type: d.kind, Object: &eventObject{entry: d.entry, deletedAt: d.deletedAt, store: w.dispatcher.Encoded, out: w.out}}
}

// eventObject is the object in an ADDED, MODIFIED or DELETED event. Each delivery has its own,
// so nothing that a consumer does to it reaches the cache or another consumer.
type eventObject struct {
	entry *entry.Entry
	// deletedAt, unless it is 0, takes the place of the entry's revision.
	deletedAt int64
	store     *encoded.Store
	out       *outbox // that it was sent to; nil for a copy
	// frames, unless it is nil, has the frame of an initial event at frameIndex.
	frames     *encoded.FrameSet
	frameIndex int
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
	o.out.signalIfEmpty()
	render := func(w io.Writer) error { return encode(o.GetObject(), w) }
	switch {
	case o.edited() || upstream.IsTable(id):
		return render(w)
	case o.frames != nil:
		return o.frames.CacheEncode(o.frameIndex, id, encode, w)
	}
	var relay *encoded.Relay
	if o.out != nil {
		relay = o.out.relay
	}
	return o.store.WriteFrame(encoded.Event{Slot: o.entry.Slot(), Encoder: id, Deleted: o.deletedAt != 0}, render, w, relay)
}

// GetObject implements runtime.CacheableObject. The caller owns the result.
func (o *eventObject) GetObject() runtime.Object {
	if o.out.signalIfEmpty(); o.edited() {
		return o.own.Load().object.DeepCopyObject()
	}
	obj := o.entry.Object()
	if o.deletedAt != 0 {
		entry.Meta(obj).SetResourceVersion(o.GetResourceVersion())
	}
	return obj
}

// Entry returns the cache's own, for a consumer in the process to keep.
func (o *eventObject) Entry() *entry.Entry { return o.entry }

// DeepCopyObject implements runtime.Object.
func (o *eventObject) DeepCopyObject() runtime.Object {
	clone := &eventObject{entry: o.entry, deletedAt: o.deletedAt, store: o.store}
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

func (o *eventObject) view() metav1.Object { return entry.Meta(o.copy().object) }

func (o *eventObject) edit() metav1.Object {
	o.copy().edited = true
	return o.view()
}

// The rest makes eventObject a metav1.Object. The first four getters need no unpacking.

func (o *eventObject) GetNamespace() string {
	if o.edited() {
		return o.view().GetNamespace()
	}
	namespace, _, _ := o.entry.Names()
	return namespace
}

func (o *eventObject) GetName() string {
	if o.edited() {
		return o.view().GetName()
	}
	_, name, _ := o.entry.Names()
	return name
}

func (o *eventObject) GetUID() types.UID {
	if o.edited() {
		return o.view().GetUID()
	}
	_, _, uid := o.entry.Names()
	return types.UID(uid)
}

func (o *eventObject) GetResourceVersion() string {
	if o.out.signalIfEmpty(); o.edited() {
		return o.view().GetResourceVersion()
	}
	return strconv.FormatInt(cmp.Or(o.deletedAt, o.entry.Revision()), 10)
}

func (o *eventObject) GetGenerateName() string            { return o.view().GetGenerateName() }
func (o *eventObject) GetGeneration() int64               { return o.view().GetGeneration() }
func (o *eventObject) GetSelfLink() string                { return o.view().GetSelfLink() }
func (o *eventObject) GetCreationTimestamp() metav1.Time  { return o.view().GetCreationTimestamp() }
func (o *eventObject) GetDeletionTimestamp() *metav1.Time { return o.view().GetDeletionTimestamp() }
func (o *eventObject) GetDeletionGracePeriodSeconds() *int64 {
	return o.view().GetDeletionGracePeriodSeconds()
}
func (o *eventObject) GetLabels() map[string]string      { return o.view().GetLabels() }
func (o *eventObject) GetAnnotations() map[string]string { return o.view().GetAnnotations() }
func (o *eventObject) GetFinalizers() []string           { return o.view().GetFinalizers() }
func (o *eventObject) GetOwnerReferences() []metav1.OwnerReference {
	return o.view().GetOwnerReferences()
}
func (o *eventObject) GetManagedFields() []metav1.ManagedFieldsEntry {
	return o.view().GetManagedFields()
}

func (o *eventObject) SetNamespace(v string)               { o.edit().SetNamespace(v) }
func (o *eventObject) SetName(v string)                    { o.edit().SetName(v) }
func (o *eventObject) SetUID(v types.UID)                  { o.edit().SetUID(v) }
func (o *eventObject) SetResourceVersion(v string)         { o.edit().SetResourceVersion(v) }
func (o *eventObject) SetGenerateName(v string)            { o.edit().SetGenerateName(v) }
func (o *eventObject) SetGeneration(v int64)               { o.edit().SetGeneration(v) }
func (o *eventObject) SetSelfLink(v string)                { o.edit().SetSelfLink(v) }
func (o *eventObject) SetCreationTimestamp(v metav1.Time)  { o.edit().SetCreationTimestamp(v) }
func (o *eventObject) SetDeletionTimestamp(v *metav1.Time) { o.edit().SetDeletionTimestamp(v) }
func (o *eventObject) SetDeletionGracePeriodSeconds(v *int64) {
	o.edit().SetDeletionGracePeriodSeconds(v)
}
func (o *eventObject) SetLabels(v map[string]string)                  { o.edit().SetLabels(v) }
func (o *eventObject) SetAnnotations(v map[string]string)             { o.edit().SetAnnotations(v) }
func (o *eventObject) SetFinalizers(v []string)                       { o.edit().SetFinalizers(v) }
func (o *eventObject) SetOwnerReferences(v []metav1.OwnerReference)   { o.edit().SetOwnerReferences(v) }
func (o *eventObject) SetManagedFields(v []metav1.ManagedFieldsEntry) { o.edit().SetManagedFields(v) }
