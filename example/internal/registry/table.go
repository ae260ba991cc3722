package registry

import (
	"context"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/api/meta"
	metatable "k8s.io/apimachinery/pkg/api/meta/table"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// table prints objects of type T for kubectl get: the name, its own columns, and the age.
type table[T runtime.Object] struct {
	columns []metav1.TableColumnDefinition
	cells   func(T) []any
}

// ConvertToTable implements rest.TableConvertor, for one object or a list.
func (t table[T]) ConvertToTable(_ context.Context, obj, options runtime.Object) (*metav1.Table, error) {
	rows, err := metatable.MetaToTableRow(obj, func(item runtime.Object, _ metav1.Object, name, age string) ([]any, error) {
		typed, ok := item.(T)
		if !ok {
			return nil, fmt.Errorf("want %T, got %T", typed, item)
		}
		return slices.Concat([]any{name}, t.cells(typed), []any{age}), nil
	})
	if err != nil {
		return nil, err
	}
	out := &metav1.Table{Rows: rows}
	if options, _ := options.(*metav1.TableOptions); options == nil || !options.NoHeaders {
		out.ColumnDefinitions = slices.Concat(
			[]metav1.TableColumnDefinition{{Name: "Name", Type: "string", Format: "name", Description: "The object's name."}},
			t.columns,
			[]metav1.TableColumnDefinition{{Name: "Age", Type: "string", Description: "The time since the object was created."}},
		)
	}
	// kubectl pages and starts its watch from the table's own metadata.
	if list, ok := obj.(metav1.ListMetaAccessor); ok {
		out.ListMeta = *list.GetListMeta().(*metav1.ListMeta)
	} else if object, err := meta.Accessor(obj); err == nil {
		out.ResourceVersion = object.GetResourceVersion()
	}
	return out, nil
}
