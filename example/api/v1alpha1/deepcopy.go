package v1alpha1

import (
	"slices"

	"k8s.io/apimachinery/pkg/runtime"
)

// DeepCopy returns a copy that shares no memory with s.
func (s *Ship) DeepCopy() *Ship {
	out := *s
	out.ObjectMeta = *s.ObjectMeta.DeepCopy()
	out.Status.Conditions = slices.Clone(s.Status.Conditions)
	return &out
}

// DeepCopy returns a copy that shares no memory with h.
func (h *Harbor) DeepCopy() *Harbor {
	out := *h
	out.ObjectMeta = *h.ObjectMeta.DeepCopy()
	return &out
}

// DeepCopyObject implements runtime.Object.
func (s *Ship) DeepCopyObject() runtime.Object { return s.DeepCopy() }

// DeepCopyObject implements runtime.Object.
func (h *Harbor) DeepCopyObject() runtime.Object { return h.DeepCopy() }

// DeepCopyObject implements runtime.Object.
func (l *ShipList) DeepCopyObject() runtime.Object { return l.DeepCopy() }

// DeepCopy returns a copy that shares no memory with l.
func (l *ShipList) DeepCopy() *ShipList {
	return &ShipList{TypeMeta: l.TypeMeta, ListMeta: *l.ListMeta.DeepCopy(), Items: copyItems(l.Items, (*Ship).DeepCopy)}
}

// DeepCopyObject implements runtime.Object.
func (l *HarborList) DeepCopyObject() runtime.Object { return l.DeepCopy() }

// DeepCopy returns a copy that shares no memory with l.
func (l *HarborList) DeepCopy() *HarborList {
	return &HarborList{TypeMeta: l.TypeMeta, ListMeta: *l.ListMeta.DeepCopy(), Items: copyItems(l.Items, (*Harbor).DeepCopy)}
}

func copyItems[T any](items []T, deepCopy func(*T) *T) []T {
	out := slices.Clone(items)
	for i := range out {
		out[i] = *deepCopy(&out[i])
	}
	return out
}
