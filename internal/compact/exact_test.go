package compact

import (
	"encoding/json"
	"errors"
	"maps"
	"math"
	"math/rand"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"
	"unique"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/intstr"
	"sigs.k8s.io/randfill"

	"github.com/crowsnest/crowsnest/internal/expect"
)

type tree struct {
	Name     string
	Next     *tree
	Children []tree
	ByName   map[string]tree
}

func withValue(value any) runtime.Object {
	return &unstructured.Unstructured{Object: map[string]any{"value": value}}
}

func TestExact(t *testing.T) {
	type scalars struct {
		a bool
		b int8
		c uint16
		d int32
		e int64
		f float32
		g uintptr
		h struct{}
	}
	type name string
	type octet uint8
	negativeZero, nan := math.Copysign(0, -1), math.Float64frombits(0x7ff8_0000_dead_beef)
	printed := resource.MustParse("1500m")
	_ = printed.String()

	for name, obj := range map[string]runtime.Object{
		"zero pod":           &corev1.Pod{},
		"kind":               &corev1.Pod{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}},
		"no fields":          hold(struct{}{}),
		"scalars":            hold([]scalars{{}, {true, -1, math.MaxUint16, math.MinInt32, math.MinInt64, -1.5, 7, struct{}{}}}),
		"floats":             hold([]float64{0, negativeZero, nan, math.Inf(-1), math.SmallestNonzeroFloat64}),
		"strings":            hold([][]name{nil, {}, {""}, {"a", "\xff\x00", name(strings.Repeat("x", maxSharedLen+1))}}),
		"bytes":              hold([][]octet{nil, {}, {0}, make([]octet, 5000), {}}),
		"slices":             hold([][]int32{nil, {}, {0}, {0, 1, 0}}),
		"zero-size elements": hold([][]struct{}{nil, {}, {{}}, {{}, {}}}),
		"arrays":             hold([2][3]name{{"a", "", "c"}}),
		"pointers":           hold([]**int{nil, new(*int), new(new(0)), new(new(1))}),
		"string maps":        hold([]map[name]name{nil, {}, {"": ""}, {"a": "b", "c": ""}}),
		"byte maps":          hold([]map[string][]byte{nil, {}, {"nil": nil, "empty": {}, "full": {1}}}),
		"other maps":         hold([]map[int16][]*bool{nil, {}, {0: {nil, new(false)}, -1: nil, 2: {}}}),
		"recursive type":     hold(tree{Next: &tree{Name: "n"}, Children: []tree{{ByName: map[string]tree{"a": {Name: "a"}, "b": {}}}}}),
		"nil opaque values": hold([]struct {
			F func()
			C chan int
			E error
			p *int
		}{{}}),
		"int or string":  hold([]intstr.IntOrString{intstr.FromInt32(0), intstr.FromInt32(-5), intstr.FromString(""), intstr.FromString("5")}),
		"raw extension":  &appsv1.ControllerRevision{Data: runtime.RawExtension{Raw: []byte(`{"a":1}`)}},
		"managed fields": hold([]*metav1.FieldsV1{nil, {}, metav1.NewFieldsV1(""), metav1.NewFieldsV1(`{"f:a":{}}`)}),
		"quantities":     hold([]corev1.ResourceList{nil, {}, {"zero": {}, "printed": printed, "binary": resource.MustParse("-1Gi"), "huge": resource.MustParse("123456789012345678901234567890.5")}}),
		"one text, all forms": hold(struct {
			S string
			B []byte
			A any
			H unique.Handle[string]
		}{"text", []byte("text"), "text", unique.Make("text")}),
		"no content":    &unstructured.Unstructured{},
		"empty content": &unstructured.Unstructured{Object: map[string]any{}},
		"JSON numbers":  withValue([]any{int64(1), 1.0, json.Number("1"), "1", json.Number(""), int64(0), 0.0, negativeZero, nan, int64(math.MinInt64), int64(math.MaxInt64)}),
		"JSON nothings": withValue([]any{nil, false, true, "", []any{}, []any(nil), map[string]any{}, map[string]any(nil), map[string]any{"": nil, "empty": map[string]any{}, "nil": map[string]any(nil)}}),
	} {
		t.Run(name, func(t *testing.T) { roundTrip(t, NewPacker(), obj) })
	}
}

// Times and handles are compared with ==, which looks at their pointers.
func TestIdentitiesSurvive(t *testing.T) {
	type value struct {
		Times  [4]metav1.MicroTime
		Handle unique.Handle[string]
	}
	want := value{Handle: unique.Make("text")}
	for i, at := range []time.Time{{}, time.Now(), time.Unix(-1, 5).UTC(), time.Unix(1e9, 0).Local()} {
		want.Times[i].Time = at
	}
	p := NewPacker()
	for _, owner := range []string{"a", otherOwner()} {
		packed := p.Pack(owner, hold(want))
		if got := packed.Unpack().(*holder[value]).Value; got != want || isKept(packed) {
			t.Errorf("owner %s: got %#v (kept: %v), want %#v", owner, got, isKept(packed), want)
		}
	}
}

func TestInexpressibleObjectsAreKept(t *testing.T) {
	loop := &tree{}
	loop.Next = loop
	// Two ways round: an encoder that did not stop at once would never finish.
	fork := map[string]any{}
	fork["left"], fork["right"] = fork, fork
	list := []any{nil}
	list[0] = list

	for name, obj := range map[string]runtime.Object{
		"channel":            hold(make(chan int)),
		"complex number":     hold(1i),
		"interface":          hold(errors.New("x")),
		"embedded object":    &appsv1.ControllerRevision{Data: runtime.RawExtension{Object: &corev1.Pod{}}},
		"not a JSON type":    hold(map[string]any{"a": 1}),
		"unexported pointer": hold(netip.MustParseAddr("::1")),
		"other handle":       hold(unique.Make(1)),
		"pointer as key":     hold(map[*int]bool{new(1): true}),
		"time zone":          hold(time.Unix(0, 0).In(time.FixedZone("odd", 60))),
		"pointer cycle":      hold(loop),
		"map cycle":          hold(fork),
		"slice cycle":        hold(list),
	} {
		t.Run(name, func(t *testing.T) {
			p := NewPacker()
			packed := p.Pack("a", obj)
			if !isKept(packed) {
				t.Fatal("the object was packed")
			}
			if got := packed.Unpack(); got == obj || !reflect.DeepEqual(got, obj) {
				t.Error("Unpack did not return an equal copy")
			}
			if packed.Size() <= 0 || packed.UnpackedSize() <= 0 {
				t.Errorf("sizes are %d and %d", packed.Size(), packed.UnpackedSize())
			}
			roundTrip(t, p, withValue("the refusal leaves nothing behind"))
		})
	}
	if !isKept(NewPacker().Pack("a", hold(func() {}))) {
		t.Error("a func was packed")
	}
}

func TestNil(t *testing.T) {
	p := NewPacker()
	if got := p.Pack("a", nil).Unpack(); got != nil {
		t.Errorf("nil unpacked to %#v", got)
	}
	if got := p.Pack("a", (*corev1.Pod)(nil)).Unpack(); got != nil {
		t.Errorf("a nil Pod unpacked to %#v, unlike DeepCopyObject", got)
	}
}

// apiTypes returns every kind in core/v1 and apps/v1, in a fixed order.
func apiTypes(t testing.TB) []reflect.Type {
	scheme := runtime.NewScheme()
	expect.NoError(t, corev1.AddToScheme(scheme))
	expect.NoError(t, appsv1.AddToScheme(scheme))
	var types []reflect.Type
	for _, version := range []schema.GroupVersion{corev1.SchemeGroupVersion, appsv1.SchemeGroupVersion} {
		known := scheme.KnownTypes(version)
		for _, kind := range slices.Sorted(maps.Keys(known)) {
			types = append(types, known[kind])
		}
	}
	return types
}

func randomObject(filler *randfill.Filler, typ reflect.Type) runtime.Object {
	obj := reflect.New(typ).Interface().(runtime.Object)
	filler.NilChance(0.3).NumElements(0, 2).Funcs(
		func(r *runtime.RawExtension, c randfill.Continue) { c.Fill(&r.Raw) },
		func(f *metav1.FieldsV1, c randfill.Continue) { f.SetRawString(c.String(0)) },
		func(q *resource.Quantity, c randfill.Continue) {
			*q = *resource.NewMilliQuantity(int64(c.Uint64()), resource.DecimalSI)
			if c.Bool() {
				q.ToDec()
			}
		},
	).Fill(obj)
	return obj
}

func TestRandomObjects(t *testing.T) {
	p := NewPacker()
	for _, typ := range apiTypes(t) {
		for seed := range int64(20) {
			roundTrip(t, p, randomObject(randfill.New().RandSource(rand.NewSource(seed)), typ))
			if t.Failed() {
				t.Fatalf("%v, seed %d", typ, seed)
			}
		}
	}
}

// scribble overwrites everything that a caller can reach from v.
func scribble(v reflect.Value) {
	switch v.Kind() {
	case reflect.Pointer, reflect.Interface:
		scribble(v.Elem())
	case reflect.Struct:
		for i := range v.NumField() {
			if v.Type().Field(i).IsExported() {
				scribble(v.Field(i))
			}
		}
	case reflect.Slice:
		for i := range v.Cap() {
			scribble(v.Slice(0, v.Cap()).Index(i))
		}
	case reflect.Map:
		for it := v.MapRange(); it.Next(); {
			scribble(it.Value())
		}
		if v.Clear(); !v.IsNil() {
			v.SetMapIndex(reflect.Zero(v.Type().Key()), reflect.Zero(v.Type().Elem()))
		}
	}
	if v.CanSet() {
		v.SetZero()
	}
}

func TestUnpackedObjectsAreIndependent(t *testing.T) {
	for _, obj := range []runtime.Object{
		shapes[0].pod(t, 0),
		shapes[1].pod(t, 0),
		&corev1.Secret{Data: map[string][]byte{"short": []byte("secret")}},
		&corev1.Secret{Data: map[string][]byte{"compressed": []byte(strings.Repeat("secret", 1000))}},
	} {
		p := NewPacker()
		for _, owner := range []string{"a", otherOwner()} {
			packed := p.Pack(owner, obj.DeepCopyObject())
			earlier := packed.Unpack()
			scribble(reflect.ValueOf(packed.Unpack()))
			checkUnpack(t, packed, obj)
			if !reflect.DeepEqual(earlier, obj) {
				t.Errorf("changing one copy of a %T changed another", obj)
			}
		}
	}
}

// The []byte fields of a compressed object lie in one buffer with its strings.
func TestBytesDoNotOverlapNeighbours(t *testing.T) {
	type value struct {
		Bytes []byte
		After string
	}
	packed := NewPacker().Pack("a", hold(value{make([]byte, 5000), "after"}))
	if !packed.compressed {
		t.Fatal("the payload was not compressed")
	}
	got := packed.Unpack().(*holder[value]).Value
	got.Bytes = append(got.Bytes, "xxxx"...)
	if got.After != "after" {
		t.Errorf("append changed the next field to %q", got.After)
	}
}

func TestPackDoesNotRetainInput(t *testing.T) {
	p, data := NewPacker(), []byte("shared")
	first, second := p.Pack("a", hold(data)), p.Pack(otherOwner(), hold(data))
	clear(data)
	checkUnpack(t, first, hold([]byte("shared")))
	checkUnpack(t, second, hold([]byte("shared")))
}
