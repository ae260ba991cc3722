package registry

import (
	"context"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage/names"
	"sigs.k8s.io/structured-merge-diff/v7/fieldpath"

	"github.com/crowsnest/crowsnest/example/api/v1alpha1"
)

// baseStrategy holds the parts of a create and update strategy that all resources here share.
type baseStrategy struct {
	runtime.ObjectTyper
	names.NameGenerator
}

var base = baseStrategy{scheme, names.SimpleNameGenerator}

func (baseStrategy) AllowCreateOnUpdate(context.Context) bool                  { return false }
func (baseStrategy) AllowUnconditionalUpdate(context.Context) bool             { return false }
func (baseStrategy) Canonicalize(runtime.Object)                               {}
func (baseStrategy) WarningsOnCreate(context.Context, runtime.Object) []string { return nil }
func (baseStrategy) WarningsOnUpdate(_ context.Context, _, _ runtime.Object) []string {
	return nil
}

// resetFields tells server-side apply which top-level field a strategy
// discards, so that no applier becomes its owner.
func resetFields(name string) map[fieldpath.APIVersion]*fieldpath.Set {
	return map[fieldpath.APIVersion]*fieldpath.Set{
		fieldpath.APIVersion(v1alpha1.GroupVersion.String()): fieldpath.NewSet(fieldpath.MakePathOrDie(name)),
	}
}
