package fanout

import (
	"cmp"
	"strconv"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// This file makes eventObject a metav1.Object. The first four getters need no unpacking.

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
	if o.out.hint(); o.edited() {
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
