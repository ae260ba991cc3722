package registry

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apiserver/pkg/endpoints/openapi"

	"github.com/crowsnest/crowsnest/example/api/v1alpha1"
)

var (
	scheme = withInternalVersion(servedScheme())
	// Codecs encodes and decodes everything that the server handles.
	Codecs = serializer.NewCodecFactory(scheme)
)

// DefinitionNamer ties OpenAPI definitions to the kinds that clients see.
func DefinitionNamer() *openapi.DefinitionNamer {
	return openapi.NewDefinitionNamer(servedScheme())
}

func servedScheme() *runtime.Scheme {
	s := runtime.NewScheme()
	utilruntime.Must(v1alpha1.AddToScheme(s))
	utilruntime.Must(s.SetVersionPriority(v1alpha1.GroupVersion))
	// The generic server looks for request options and discovery types under "v1".
	core := schema.GroupVersion{Version: "v1"}
	metav1.AddToGroupVersion(s, core)
	s.AddUnversionedTypes(core, &metav1.Status{}, &metav1.APIVersions{}, &metav1.APIGroupList{}, &metav1.APIGroup{}, &metav1.APIResourceList{})
	return s
}

// withInternalVersion lets the one served version double as the internal one,
// so that no conversions are needed until a second version arrives.
func withInternalVersion(s *runtime.Scheme) *runtime.Scheme {
	internal := schema.GroupVersion{Group: v1alpha1.GroupVersion.Group, Version: runtime.APIVersionInternal}
	s.AddKnownTypes(internal, &v1alpha1.Ship{}, &v1alpha1.ShipList{}, &v1alpha1.Harbor{}, &v1alpha1.HarborList{})
	return s
}
