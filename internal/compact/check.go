package compact

import (
	"fmt"
	"math"
	"reflect"

	"k8s.io/apimachinery/pkg/runtime"
)

// The first objects of a Packer are all checked, and then one in checkEvery, which is prime so
// that it falls in with no pattern of writes.
const checkFirst, checkEvery = 8, 499

func isSampled(n uint64) bool { return n <= checkFirst || n%checkEvery == 0 }

// check reports whether v unpacks to obj.
func (p *Packer) check(v *Packed, identity string, obj runtime.Object) (ok bool) {
	defer func() {
		if r := recover(); r != nil {
			p.disable(fmt.Errorf("unpacking a %T panicked: %v", obj, r))
		}
	}()
	path, differs := difference(reflect.ValueOf(obj), reflect.ValueOf(v.Unpack(identity)))
	if differs {
		p.disable(fmt.Errorf("an unpacked object differs from the original at %T%s", obj, path))
	}
	return !differs
}

func (p *Packer) disable(err error) {
	if !p.disabled.Swap(true) {
		p.onMismatch(err)
	}
}

// difference is as strict as reflect.DeepEqual, except that it compares floats by their bits, so
// that no client can pass off a NaN as a mismatch. The path names fields, but no keys or values,
// which may be secret. Neither value may hold a cycle.
func difference(a, b reflect.Value) (path string, differs bool) {
	if !a.IsValid() || !b.IsValid() || a.Type() != b.Type() {
		return "", a.IsValid() || b.IsValid()
	}
	switch a.Kind() {
	case reflect.Pointer:
		if a.Pointer() == b.Pointer() {
			return "", false
		}
		return difference(a.Elem(), b.Elem())
	case reflect.Interface:
		return difference(a.Elem(), b.Elem())
	case reflect.Struct:
		for i := range a.NumField() {
			if path, differs := difference(a.Field(i), b.Field(i)); differs {
				return "." + a.Type().Field(i).Name + path, true
			}
		}
	case reflect.Slice, reflect.Array:
		if a.Len() != b.Len() || a.Kind() == reflect.Slice && a.IsNil() != b.IsNil() {
			return "", true
		}
		if a.Kind() == reflect.Slice && a.Type().Elem().Kind() == reflect.Uint8 {
			return "", view(a.Bytes()) != view(b.Bytes())
		}
		for i := range a.Len() {
			if path, differs := difference(a.Index(i), b.Index(i)); differs {
				return "[]" + path, true
			}
		}
	case reflect.Map:
		if a.Len() != b.Len() || a.IsNil() != b.IsNil() {
			return "", true
		}
		for it := a.MapRange(); it.Next(); {
			if path, differs := difference(it.Value(), b.MapIndex(it.Key())); differs {
				return "[]" + path, true
			}
		}
	case reflect.Float32, reflect.Float64:
		return "", math.Float64bits(a.Float()) != math.Float64bits(b.Float())
	case reflect.Func:
		return "", !a.IsNil() || !b.IsNil()
	default:
		return "", !a.Equal(b)
	}
	return "", false
}
