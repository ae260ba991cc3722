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
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/randfill"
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
		"strings":            hold([][]name{nil, {}, {""}, {"a", "\xff\x00", name(strings.Repeat("x", maxBase+1))}}),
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
		t.Run(name, func(t *testing.T) { roundTrip(t, newPacker(t), obj) })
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
	everyWay(newPacker(t), hold(want), func(v *Packed, identity string) {
		if got := v.Unpack(identity).(*holder[value]).Value; got != want || isKept(v) {
			t.Errorf("%s: got %#v (kept: %v), want %#v", identity, got, isKept(v), want)
		}
	})
}

func mapOf[V any](n int, value func(i int) V) map[string]V {
	m := map[string]V{}
	for i := range n {
		m[key(i)] = value(i)
	}
	return m
}

func TestOnlyObjectsWithLongTypedMapsAreKept(t *testing.T) {
	for _, n := range []int{MaxMapLen, MaxMapLen + 1} {
		for name, obj := range map[string]runtime.Object{
			"strings": &corev1.ConfigMap{Data: mapOf(n, key)},
			"bytes":   &corev1.Secret{Data: mapOf(n, func(i int) []byte { return []byte(key(i)) })},
			"other":   hold(mapOf(n, func(i int) int { return i })),
		} {
			v := newPacker(t).Pack("a", obj, nil)
			if isKept(v) != (n > MaxMapLen) || !reflect.DeepEqual(v.Unpack("a"), obj) {
				t.Errorf("%d %s: kept is %t, or the copy differs", n, name, isKept(v))
			}
		}
		roundTrip(t, newPacker(t), hold(mapOf(n, func(i int) any { return key(i) })))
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
			p := newPacker(t)
			packed := p.Pack("a", obj, nil)
			if !isKept(packed) {
				t.Fatal("the object was packed")
			}
			if got := packed.Unpack("a"); got == obj || !reflect.DeepEqual(got, obj) {
				t.Error("Unpack did not return an equal copy")
			}
			if got, size := packed.View("a"); got != obj || size != 0 {
				t.Errorf("View made a copy, or counted %d bytes again", size)
			}
			if packed.Size() <= 0 || packed.UnpackedSize() <= 0 {
				t.Errorf("sizes are %d and %d", packed.Size(), packed.UnpackedSize())
			}
			roundTrip(t, p, withValue("the refusal leaves nothing behind"))
		})
	}
	if !isKept(newPacker(t).Pack("a", hold(func() {}), nil)) {
		t.Error("a func was packed")
	}
}

func TestNil(t *testing.T) {
	p := newPacker(t)
	if got := p.Pack("a", nil, nil).Unpack("a"); got != nil {
		t.Errorf("nil unpacked to %#v", got)
	}
	if got := p.Pack("a", (*corev1.Pod)(nil), nil).Unpack("a"); got != nil {
		t.Errorf("a nil Pod unpacked to %#v, unlike DeepCopyObject", got)
	}
}

// apiTypes returns every type in client-go's scheme, in a fixed order.
func apiTypes() []reflect.Type {
	return slices.Compact(slices.SortedFunc(maps.Values(scheme.Scheme.AllKnownTypes()), func(a, b reflect.Type) int {
		return strings.Compare(a.PkgPath()+a.Name(), b.PkgPath()+b.Name())
	}))
}

func randomObject(filler *randfill.Filler, typ reflect.Type) runtime.Object {
	obj := reflect.New(typ).Interface().(runtime.Object)
	filler.Fill(obj)
	return obj
}

func forAPITypes(filler *randfill.Filler) *randfill.Filler {
	return filler.NilChance(0.3).NumElements(0, 2).Funcs(
		func(*runtime.Object, randfill.Continue) {}, // as in a WatchEvent; one that is set is not packed
		func(r *runtime.RawExtension, c randfill.Continue) { c.Fill(&r.Raw) },
		func(f *metav1.FieldsV1, c randfill.Continue) { f.SetRawString(c.String(0)) },
		func(q *resource.Quantity, c randfill.Continue) {
			*q = *resource.NewMilliQuantity(int64(c.Uint64()), resource.DecimalSI)
			if c.Bool() {
				q.ToDec()
			}
		},
	)
}

// mutated returns a copy of obj in which one part, at any depth, is filled anew.
func mutated(r *rand.Rand, filler *randfill.Filler, obj runtime.Object) runtime.Object {
	obj = obj.DeepCopyObject()
	part := reflect.ValueOf(obj).Elem()
	for depth := 0; depth == 0 || r.Intn(8) > 0; depth++ {
		switch {
		case part.Kind() == reflect.Struct && part.NumField() > 0:
			if field := part.Field(r.Intn(part.NumField())); field.CanSet() {
				part = field
			}
		case part.Kind() == reflect.Slice && part.Len() > 0:
			part = part.Index(r.Intn(part.Len()))
		case part.Kind() == reflect.Pointer && !part.IsNil():
			part = part.Elem()
		}
	}
	filler.Fill(part.Addr().Interface())
	return obj
}

// shapeOf names the chain that a read of v follows.
func shapeOf(v *Packed) string {
	switch {
	case v == nil:
		return "nothing"
	case v == v.family.base:
		return "base"
	case v.storedAs == asPlain:
		return "plain"
	case v.storedAs == asPatch:
		return "patch of " + shapeOf(v.parent)
	}
	return "delta of " + shapeOf(v.parent)
}

// checkRelatives packs siblings of obj and versions of each, and reads them once all are packed.
func checkRelatives(t testing.TB, p *Packer, r *rand.Rand, obj runtime.Object, shapes map[string]int) {
	filler := forAPITypes(randfill.New().RandSource(r))
	var reads []func()
	for i := range 6 {
		var earlier *Packed
		version := obj
		for range 3 {
			version = mutated(r, filler, version)
			v, want := p.Pack(key(i), version, earlier), version
			reads = append(reads, func() { checkUnpack(t, v, key(i), want) })
			shapes[shapeOf(v)]++
			earlier = v
		}
	}
	for _, read := range reads {
		read()
	}
}

func TestEveryBuiltInType(t *testing.T) {
	types, shapes := apiTypes(), map[string]int{}
	for i, typ := range types {
		p, r := newPacker(t), rand.New(rand.NewSource(int64(i)))
		for range 2 {
			checkRelatives(t, p, r, randomObject(forAPITypes(randfill.New().RandSource(r)), typ), shapes)
		}
		if t.Failed() {
			t.Fatalf("%v, seed %d", typ, i)
		}
	}
	t.Logf("%d types: %v", len(types), shapes)
	for _, shape := range []string{"plain", "delta of base", "patch of plain", "patch of delta of base"} {
		if shapes[shape] < len(types) {
			t.Errorf("only %d objects were a %s", shapes[shape], shape)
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
		everyWay(newPacker(t), obj.DeepCopyObject(), func(v *Packed, identity string) {
			earlier := v.Unpack(identity)
			scribble(reflect.ValueOf(v.Unpack(identity)))
			checkUnpack(t, v, identity, obj)
			if !reflect.DeepEqual(earlier, obj) {
				t.Errorf("changing one copy of a %T changed another", obj)
			}
		})
	}
}

func TestUnpackedObjectsOutliveScratchSpace(t *testing.T) {
	for _, s := range shapes {
		p := newPacker(t)
		var unpacked []runtime.Object
		for i := range 20 {
			unpacked = append(unpacked, p.Pack(key(i), s.pod(t, i), nil).Unpack(key(i)))
		}
		for i, got := range unpacked {
			// Compared as JSON, since equal handles would hide a change to their text.
			want, _ := json.Marshal(s.pod(t, i))
			if text, err := json.Marshal(got); err != nil || string(text) != string(want) {
				t.Fatalf("%s pod %d changed after it was unpacked (%v)", s.name, i, err)
			}
		}
	}
}

func TestPackDoesNotRetainInput(t *testing.T) {
	text := strings.Repeat("shared", 20)
	data, packed := []byte(text), map[*Packed]string{}
	everyWay(newPacker(t), hold(data), func(v *Packed, identity string) { packed[v] = identity })
	clear(data)
	for v, identity := range packed {
		checkUnpack(t, v, identity, hold([]byte(text)))
	}
}
