package v1alpha1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

var (
	// GroupVersion names this API.
	GroupVersion = schema.GroupVersion{Group: "fleet.example.com", Version: "v1alpha1"}
	// Ships is the resource that holds Ship objects.
	Ships = GroupVersion.WithResource("ships")
	// Harbors is the resource that holds Harbor objects.
	Harbors = GroupVersion.WithResource("harbors")
)

// AddToScheme registers the types of this API.
func AddToScheme(scheme *runtime.Scheme) error {
	scheme.AddKnownTypes(GroupVersion, &Ship{}, &ShipList{}, &Harbor{}, &HarborList{})
	metav1.AddToGroupVersion(scheme, GroupVersion)
	return scheme.AddFieldLabelConversionFunc(GroupVersion.WithKind("Ship"), func(field, value string) (string, string, error) {
		if field == ShipHarborField {
			return field, value, nil
		}
		return runtime.DefaultMetaV1FieldSelectorConversion(field, value)
	})
}
