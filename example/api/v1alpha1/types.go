// Package v1alpha1 is the example's API: Ships, and the Harbors that they are bound for.
//
// Deep copies and OpenAPI definitions are written by hand, so a new field must
// be added to deepcopy.go (unless it is a plain value) and to openapi.go.
package v1alpha1

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

const (
	// ShipHarborField selects Ships by spec.harbor in a field selector.
	ShipHarborField = "spec.harbor"
	// ShipDocked is the type of the condition that says whether a Ship lies in its Harbor.
	ShipDocked = "Docked"
)

// Ship is a namespaced resource with a status subresource.
type Ship struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Spec   ShipSpec   `json:"spec"`
	Status ShipStatus `json:"status,omitzero"`
}

// ShipSpec is what the owner of a Ship asks for.
type ShipSpec struct {
	// Harbor names the Harbor to dock in. It is empty for a Ship at sea.
	Harbor string `json:"harbor,omitempty"`
	// Crew is the number of people on board.
	Crew int32 `json:"crew,omitempty"`
}

// ShipStatus is what was last observed of a Ship.
type ShipStatus struct {
	// ObservedGeneration is the generation of the spec that this status describes.
	ObservedGeneration int64 `json:"observedGeneration,omitempty"`
	// Conditions holds at most one condition of each type.
	Conditions []metav1.Condition `json:"conditions,omitempty" patchStrategy:"merge" patchMergeKey:"type"`
}

// ShipList is a list of Ships.
type ShipList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []Ship `json:"items"`
}

// Harbor is a cluster-scoped resource.
type Harbor struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Spec HarborSpec `json:"spec"`
}

// HarborSpec describes a Harbor.
type HarborSpec struct {
	// Country is where the Harbor lies.
	Country string `json:"country,omitempty"`
	// Closed is true while no Ship may dock.
	Closed bool `json:"closed,omitempty"`
}

// HarborList is a list of Harbors.
type HarborList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []Harbor `json:"items"`
}
