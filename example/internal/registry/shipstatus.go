package registry

import (
	"context"

	"k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/validation/field"
	genericregistry "k8s.io/apiserver/pkg/registry/generic/registry"
	"k8s.io/apiserver/pkg/registry/rest"
	"sigs.k8s.io/structured-merge-diff/v7/fieldpath"

	"github.com/crowsnest/crowsnest/example/api/v1alpha1"
)

// shipStatus is the status subresource. Embedding interfaces, not the store,
// keeps it to get, update and patch.
type shipStatus struct {
	rest.Patcher
	rest.ResetFieldsStrategy
	rest.TableConvertor
}

func newShipStatus(ships *genericregistry.Store) shipStatus {
	strategy := shipStatusStrategy{shipStrategy{base}}
	store := *ships
	store.UpdateStrategy, store.ResetFieldsStrategy = strategy, strategy
	return shipStatus{&store, &store, &store}
}

// Update never creates a Ship, not even for server-side apply.
func (s shipStatus) Update(ctx context.Context, name string, info rest.UpdatedObjectInfo, validateCreate rest.ValidateObjectFunc,
	validateUpdate rest.ValidateObjectUpdateFunc, _ bool, options *metav1.UpdateOptions) (runtime.Object, bool, error) {
	return s.Patcher.Update(ctx, name, info, validateCreate, validateUpdate, false, options)
}

// Destroy does nothing, because the storage belongs to the store of Ships.
func (shipStatus) Destroy() {}

// shipStatusStrategy governs writes to the subresource, which change only the status.
type shipStatusStrategy struct{ shipStrategy }

func (shipStatusStrategy) GetResetFields() map[fieldpath.APIVersion]*fieldpath.Set {
	return resetFields("spec")
}

func (shipStatusStrategy) PrepareForUpdate(_ context.Context, obj, old runtime.Object) {
	ship, was := obj.(*v1alpha1.Ship), old.(*v1alpha1.Ship)
	ship.Spec = was.Spec
	metav1.ResetObjectMetaForStatus(ship, was)
}

func (shipStatusStrategy) ValidateUpdate(_ context.Context, obj, _ runtime.Object) field.ErrorList {
	status, path := obj.(*v1alpha1.Ship).Status, field.NewPath("status")
	errs := validation.ValidateNonnegativeField(status.ObservedGeneration, path.Child("observedGeneration"))
	return append(errs, metavalidation.ValidateConditions(status.Conditions, path.Child("conditions"))...)
}
