package registry

import (
	"cmp"
	"context"
	"fmt"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/apiserver/pkg/registry/generic"
	genericregistry "k8s.io/apiserver/pkg/registry/generic/registry"
	"k8s.io/apiserver/pkg/storage"
	"sigs.k8s.io/structured-merge-diff/v7/fieldpath"

	"github.com/crowsnest/crowsnest/example/api/v1alpha1"
)

func newShipStore(getter generic.RESTOptionsGetter) (*genericregistry.Store, error) {
	strategy := shipStrategy{base}
	store := &genericregistry.Store{
		NewFunc:                   func() runtime.Object { return &v1alpha1.Ship{} },
		NewListFunc:               func() runtime.Object { return &v1alpha1.ShipList{} },
		DefaultQualifiedResource:  v1alpha1.Ships.GroupResource(),
		SingularQualifiedResource: v1alpha1.GroupVersion.WithResource("ship").GroupResource(),
		PredicateFunc: func(label labels.Selector, field fields.Selector) storage.SelectionPredicate {
			return storage.SelectionPredicate{Label: label, Field: field, GetAttrs: shipAttrs}
		},
		CreateStrategy:      strategy,
		UpdateStrategy:      strategy,
		DeleteStrategy:      strategy,
		ResetFieldsStrategy: strategy,
		TableConvertor:      shipTable,
	}
	// No indexers or trigger functions are declared: Crowsnest indexes the
	// labels and fields that clients select by.
	return store, store.CompleteWithOptions(&generic.StoreOptions{RESTOptions: getter, AttrFunc: shipAttrs})
}

func shipAttrs(obj runtime.Object) (labels.Set, fields.Set, error) {
	ship, ok := obj.(*v1alpha1.Ship)
	if !ok {
		return nil, nil, fmt.Errorf("want a Ship, got %T", obj)
	}
	selectable := fields.Set{v1alpha1.ShipHarborField: ship.Spec.Harbor}
	return ship.Labels, generic.AddObjectMetaFieldsSet(selectable, &ship.ObjectMeta, true), nil
}

var shipTable = table[*v1alpha1.Ship]{
	columns: []metav1.TableColumnDefinition{
		{Name: "Harbor", Type: "string", Description: "The harbor to dock in."},
		{Name: "Crew", Type: "integer", Description: "The number of people on board."},
		{Name: "Docked", Type: "string", Description: "The status of the Docked condition."},
	},
	cells: func(ship *v1alpha1.Ship) []any {
		docked := metav1.ConditionUnknown
		if condition := meta.FindStatusCondition(ship.Status.Conditions, v1alpha1.ShipDocked); condition != nil {
			docked = condition.Status
		}
		return []any{cmp.Or(ship.Spec.Harbor, "<none>"), int64(ship.Spec.Crew), string(docked)}
	},
}

// shipStrategy governs writes to a Ship itself, which cannot change its status.
type shipStrategy struct{ baseStrategy }

func (shipStrategy) NamespaceScoped() bool { return true }

func (shipStrategy) GetResetFields() map[fieldpath.APIVersion]*fieldpath.Set {
	return resetFields("status")
}

func (shipStrategy) PrepareForCreate(_ context.Context, obj runtime.Object) {
	ship := obj.(*v1alpha1.Ship)
	ship.Generation = 1
	ship.Status = v1alpha1.ShipStatus{}
}

func (shipStrategy) PrepareForUpdate(_ context.Context, obj, old runtime.Object) {
	ship, was := obj.(*v1alpha1.Ship), old.(*v1alpha1.Ship)
	ship.Status = was.Status
	if ship.Spec != was.Spec {
		ship.Generation = was.Generation + 1
	}
}

func (shipStrategy) Validate(_ context.Context, obj runtime.Object) field.ErrorList {
	ship, spec := obj.(*v1alpha1.Ship), field.NewPath("spec")
	errs := validation.ValidateObjectMeta(&ship.ObjectMeta, true, validation.NameIsDNSSubdomain, field.NewPath("metadata"))
	if ship.Spec.Harbor != "" {
		for _, reason := range validation.NameIsDNSSubdomain(ship.Spec.Harbor, false) {
			errs = append(errs, field.Invalid(spec.Child("harbor"), ship.Spec.Harbor, reason))
		}
	}
	return append(errs, validation.ValidateNonnegativeField(int64(ship.Spec.Crew), spec.Child("crew"))...)
}

func (s shipStrategy) ValidateUpdate(ctx context.Context, obj, _ runtime.Object) field.ErrorList {
	return s.Validate(ctx, obj)
}
