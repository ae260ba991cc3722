package compact

import (
	"math"
	"reflect"
	"testing"
	"unique"
)

// The round trips rest on difference, so it is held against reflect.DeepEqual.
func TestDifference(t *testing.T) {
	values := func() []any {
		return []any{
			nil, 0, 1, int64(1), 1.0, 1.5, "", "a", true, (*int)(nil), new(0), new(1), new(any), new(any(0)),
			[]byte(nil), []byte{}, []byte{0}, []byte{1}, []int(nil), []int{}, []int{0}, []int{1}, [1]int{0}, [1]int{1},
			map[string]any(nil), map[string]any{}, map[string]any{"a": nil}, map[string]any{"b": nil}, map[string]any{"a": 1},
			struct{ a, b int }{0, 0}, struct{ a, b int }{0, 1}, struct{ b []byte }{[]byte{1}}, unique.Make("a"), unique.Make("b"),
		}
	}
	for _, a := range values() {
		for _, b := range values() {
			if _, differs := difference(reflect.ValueOf(a), reflect.ValueOf(b)); differs == reflect.DeepEqual(a, b) {
				t.Errorf("%#v against %#v: differs is %v", a, b, differs)
			}
		}
	}
	if _, differs := difference(reflect.ValueOf(math.NaN()), reflect.ValueOf(math.NaN())); differs {
		t.Error("a NaN differs from itself")
	}
	if _, differs := difference(reflect.ValueOf(0.0), reflect.ValueOf(math.Copysign(0, -1))); !differs {
		t.Error("the two zeros are alike")
	}
}
