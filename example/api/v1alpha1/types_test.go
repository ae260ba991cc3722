package v1alpha1

import (
	"reflect"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/kube-openapi/pkg/validation/spec"
	"sigs.k8s.io/randfill"
)

// These tests stand in for the generators: they fail when a new field is missed.

func TestDeepCopySharesNothing(t *testing.T) {
	for _, obj := range []runtime.Object{&ShipList{}, &HarborList{}} {
		randfill.NewWithSeed(1).NilChance(0).NumElements(1, 2).Fill(obj)
		copied := obj.DeepCopyObject()
		if !reflect.DeepEqual(obj, copied) {
			t.Errorf("%T: the copy differs", obj)
		}
		checkDisjoint(t, reflect.TypeOf(obj).String(), reflect.ValueOf(obj), reflect.ValueOf(copied))
	}
}

func checkDisjoint(t *testing.T, path string, a, b reflect.Value) {
	switch a.Kind() {
	case reflect.Pointer, reflect.Map, reflect.Slice:
		if !a.IsNil() && a.Pointer() == b.Pointer() && (a.Kind() == reflect.Pointer || a.Len() > 0) {
			t.Errorf("%s is shared", path)
		} else if a.Kind() == reflect.Pointer && !a.IsNil() {
			checkDisjoint(t, path, a.Elem(), b.Elem())
		} else if a.Kind() == reflect.Slice && a.Len() > 0 {
			checkDisjoint(t, path+"[0]", a.Index(0), b.Index(0))
		}
	case reflect.Struct:
		for i := range a.NumField() {
			if field := a.Type().Field(i); field.IsExported() {
				checkDisjoint(t, path+"."+field.Name, a.Field(i), b.Field(i))
			}
		}
	}
}

func TestOpenAPIDescribesEveryField(t *testing.T) {
	definitions := OpenAPIDefinitions(spec.MustCreateRef)
	for _, obj := range []interface{ OpenAPIModelName() string }{Ship{}, ShipList{}, Harbor{}, HarborList{}} {
		checkDescribed(t, obj.OpenAPIModelName(), reflect.TypeOf(obj), definitions[obj.OpenAPIModelName()].Schema)
	}
}

func checkDescribed(t *testing.T, path string, typ reflect.Type, schema spec.Schema) {
	for field := range typ.Fields() {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		property, found := schema.Properties[name]
		switch {
		case name == "":
			checkDescribed(t, path, field.Type, schema)
		case !found:
			t.Errorf("%s.%s has no schema", path, name)
		case field.Type.Kind() == reflect.Struct && property.Ref.String() == "":
			checkDescribed(t, path+"."+name, field.Type, property)
		}
	}
}
