package registry

import (
	"context"

	"k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/apiserver/pkg/registry/generic"
	genericregistry "k8s.io/apiserver/pkg/registry/generic/registry"

	"github.com/crowsnest/crowsnest/example/api/v1alpha1"
)

func newHarborStore(getter generic.RESTOptionsGetter) (*genericregistry.Store, error) {
	strategy := harborStrategy{base}
	store := &genericregistry.Store{
		NewFunc:                   func() runtime.Object { return &v1alpha1.Harbor{} },
		NewListFunc:               func() runtime.Object { return &v1alpha1.HarborList{} },
		DefaultQualifiedResource:  v1alpha1.Harbors.GroupResource(),
		SingularQualifiedResource: v1alpha1.GroupVersion.WithResource("harbor").GroupResource(),
		CreateStrategy:            strategy,
		UpdateStrategy:            strategy,
		DeleteStrategy:            strategy,
		TableConvertor:            harborTable,
	}
	return store, store.CompleteWithOptions(&generic.StoreOptions{RESTOptions: getter})
}

var harborTable = table[*v1alpha1.Harbor]{
	columns: []metav1.TableColumnDefinition{
		{Name: "Country", Type: "string", Description: "Where the harbor lies."},
		{Name: "Closed", Type: "boolean", Description: "True while no ship may dock."},
	},
	cells: func(harbor *v1alpha1.Harbor) []any { return []any{harbor.Spec.Country, harbor.Spec.Closed} },
}

type harborStrategy struct{ baseStrategy }

func (harborStrategy) NamespaceScoped() bool { return false }

func (harborStrategy) PrepareForCreate(_ context.Context, obj runtime.Object) {
	obj.(*v1alpha1.Harbor).Generation = 1
}

func (harborStrategy) PrepareForUpdate(_ context.Context, obj, old runtime.Object) {
	harbor, was := obj.(*v1alpha1.Harbor), old.(*v1alpha1.Harbor)
	if harbor.Spec != was.Spec {
		harbor.Generation = was.Generation + 1
	}
}

func (harborStrategy) Validate(_ context.Context, obj runtime.Object) field.ErrorList {
	return validation.ValidateObjectMeta(&obj.(*v1alpha1.Harbor).ObjectMeta, false, validation.NameIsDNSSubdomain, field.NewPath("metadata"))
}

func (s harborStrategy) ValidateUpdate(ctx context.Context, obj, _ runtime.Object) field.ErrorList {
	return s.Validate(ctx, obj)
}
