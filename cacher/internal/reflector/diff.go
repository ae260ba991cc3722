package reflector

import (
	"reflect"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/watchcache"
)

// Change is what has happened to a key. Old is zero if it is new, and New if it is gone.
type Change[V comparable] struct {
	Key      string
	Old, New V
}

// Diff returns how two snapshots differ: first what is gone and then the rest, each in key order.
func Diff[V comparable](before, after map[string]V, same func(a, b V) bool) []Change[V] {
	var gone, changed []Change[V]
	for key, old := range before {
		if _, stays := after[key]; !stays {
			gone = append(gone, Change[V]{Key: key, Old: old})
		}
	}
	for key, now := range after {
		if old, known := before[key]; !known || !same(old, now) {
			changed = append(changed, Change[V]{Key: key, Old: old, New: now})
		}
	}
	for _, changes := range [][]Change[V]{gone, changed} {
		slices.SortFunc(changes, func(a, b Change[V]) int { return strings.Compare(a.Key, b.Key) })
	}
	return append(gone, changed...)
}

// Same reports whether two entries, of different caches perhaps, show the same. The revision alone does not say:
// etcd may have been restored, and a stored value decodes differently once its definition has changed.
func Same(a, b *watchcache.Entry) bool {
	return a == b || a.Revision() == b.Revision() && reflect.DeepEqual(a.View(), b.View())
}

// ObjectOf returns a copy that the caller owns. deletedAt, unless it is 0, becomes its resource version.
func ObjectOf(e *watchcache.Entry, deletedAt int64) runtime.Object {
	obj := e.Object().(object)
	if deletedAt != 0 {
		obj.SetResourceVersion(strconv.FormatInt(deletedAt, 10))
	}
	return obj
}
