package subscriber

import (
	"hash/maphash"
	"reflect"
	"time"
)

// digest stands for an object's content. The same stored value can decode differently once a
// custom resource's definition has changed, so a revision alone does not.
//
// It is made by reflection because internal types have no encoding that is both cheap and complete.
type digest uint64

var (
	seed         = maphash.MakeSeed()
	locationType = reflect.TypeFor[*time.Location]()
)

func digestOf(obj Object) digest { return digestValue(reflect.ValueOf(obj)) }

func hashed[T comparable](v T) digest { return digest(maphash.Comparable(seed, v)) }

// then combines digests in a way that depends on their order.
func (d digest) then(next digest) digest { return hashed([2]digest{d, next}) }

func digestValue(v reflect.Value) (d digest) {
	switch kind := v.Kind(); {
	case kind == reflect.String:
		return hashed(v.String())
	case kind == reflect.Bool:
		return hashed(v.Bool())
	case v.CanInt():
		return hashed(v.Int())
	case v.CanUint():
		return hashed(v.Uint())
	case v.CanFloat():
		return hashed(v.Float())
	case kind == reflect.Pointer, kind == reflect.Interface:
		// A location loads its zones on first use.
		if !v.IsNil() && v.Type() != locationType {
			d = d.then(digestValue(v.Elem()))
		}
	case kind == reflect.Struct:
		for i := range v.NumField() {
			d = d.then(digestValue(v.Field(i)))
		}
	case kind == reflect.Slice && v.Type().Elem().Kind() == reflect.Uint8:
		return digest(maphash.Bytes(seed, v.Bytes()))
	case kind == reflect.Slice, kind == reflect.Array:
		for i := range v.Len() {
			d = d.then(digestValue(v.Index(i)))
		}
	case kind == reflect.Map:
		for pairs := v.MapRange(); pairs.Next(); {
			d += digestValue(pairs.Key()).then(digestValue(pairs.Value()))
		}
	}
	return d
}
