package compact

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/json"
	"sigs.k8s.io/yaml"

	"github.com/crowsnest/crowsnest/internal/expect"
)

// holder makes an object of any value. Its copy is shallow, which is enough to
// show that a kept object is copied through DeepCopyObject.
type holder[T any] struct{ Value T }

func hold[T any](v T) runtime.Object { return &holder[T]{v} }

func (*holder[T]) GetObjectKind() schema.ObjectKind { return schema.EmptyObjectKind }
func (h *holder[T]) DeepCopyObject() runtime.Object { return &holder[T]{h.Value} }

func isKept(p Packed) bool { return p.from != nil && p.from.kept != nil }

// difference returns the path at which a and b differ, or "". It is as strict
// as reflect.DeepEqual, except that it compares floats by their bits.
func difference(a, b reflect.Value) string {
	if a.IsValid() != b.IsValid() || a.IsValid() && a.Type() != b.Type() {
		return fmt.Sprintf(": %#v against %#v", a, b)
	}
	switch a.Kind() {
	case reflect.Pointer, reflect.Interface:
		return difference(a.Elem(), b.Elem())
	case reflect.Struct:
		for i := range a.NumField() {
			if d := difference(a.Field(i), b.Field(i)); d != "" {
				return "." + a.Type().Field(i).Name + d
			}
		}
	case reflect.Slice, reflect.Array:
		if a.Len() != b.Len() || a.Kind() == reflect.Slice && a.IsNil() != b.IsNil() {
			return fmt.Sprintf(": %#v against %#v", a, b)
		}
		for i := range a.Len() {
			if d := difference(a.Index(i), b.Index(i)); d != "" {
				return fmt.Sprintf("[%d]%s", i, d)
			}
		}
	case reflect.Map:
		if a.Len() != b.Len() || a.IsNil() != b.IsNil() {
			return fmt.Sprintf(": %#v against %#v", a, b)
		}
		for it := a.MapRange(); it.Next(); {
			if d := difference(it.Value(), b.MapIndex(it.Key())); d != "" {
				return fmt.Sprintf("[%v]%s", it.Key(), d)
			}
		}
	case reflect.Float32, reflect.Float64:
		if x, y := math.Float64bits(a.Float()), math.Float64bits(b.Float()); x != y {
			return fmt.Sprintf(": bits %x against %x", x, y)
		}
	case reflect.Func:
		if !a.IsNil() || !b.IsNil() {
			return ": a func"
		}
	default:
		if !a.Equal(b) {
			return fmt.Sprintf(": %#v against %#v", a, b)
		}
	}
	return ""
}

func checkUnpack(t testing.TB, p Packed, want runtime.Object) {
	t.Helper()
	if isKept(p) {
		t.Errorf("%T was kept whole, not packed", want)
	} else if d := difference(reflect.ValueOf(p.Unpack()), reflect.ValueOf(want)); d != "" {
		t.Errorf("unpacked and original differ at %T%s", want, d)
	}
}

// roundTrip packs obj for two owners, so that its strings are tried first as
// literals and then from the table. A Pack that keeps obj fails the test, so
// it is safe to go on using obj.
func roundTrip(t testing.TB, p *Packer, obj runtime.Object) {
	t.Helper()
	first, second := p.Pack("a", obj), p.Pack(otherOwner(), obj)
	checkUnpack(t, first, obj)
	checkUnpack(t, second, obj)
}

// otherOwner returns an owner that the filter can tell from "a".
var otherOwner = sync.OnceValue(func() string {
	other := "b"
	for (hashOwner(other)^hashOwner("a"))&ownerMask == 0 {
		other += "b"
	}
	return other
})

var exemplar = sync.OnceValues(func() ([]byte, error) {
	dir, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "k8s.io/apiserver").Output()
	if err != nil {
		return nil, fmt.Errorf("locating k8s.io/apiserver: %w", err)
	}
	data, err := os.ReadFile(filepath.Join(string(bytes.TrimSpace(dir)), "pkg/storage/testing/testdata/exemplar_pod.yaml"))
	if err != nil {
		return nil, err
	}
	return yaml.YAMLToJSON(data)
})

// podJSON returns the i-th variation of upstream's exemplar Pod. It has its
// own name, UID, address and containers, and shares a workload with 49 others.
func podJSON(t testing.TB, i int) []byte {
	t.Helper()
	data, err := exemplar()
	if err != nil {
		t.Fatal(err)
	}
	id := func(kind string, n, length int) string {
		return fmt.Sprintf("%x", sha256.Sum256(fmt.Append(nil, kind, n)))[:length]
	}
	return []byte(strings.NewReplacer(
		"eb30a43a-54b2-441a-8c42-3b7dec491d44", id("uid", i, 36),
		"55338d45-98ff-4b84-949d-1619bff3c641", id("owner", i/50, 36),
		`"name":"small-deployment-10-67cc84df8d-`, `"name":"small-deployment-`+id("name", i, 14),
		"67cc84df8d", id("template", i/50, 10),
		"10.244.7.83", fmt.Sprintf("10.244.%d.%d", i/250, i%250),
		"192.168.8.8", fmt.Sprintf("192.168.8.%d", i%97),
		"bbb710b46090518dfc404bf82b59ee1852230fab410c44863c421332d64a5eb1", id("main", i, 64),
		"91e8a3c8b793f5563ab9885872c2f7ae53a351a748b92fe152b9583d3e852902", id("sidecar", i, 64),
		"2026-04-23T12:23", fmt.Sprintf("2026-04-%02dT%02d:%02d", 1+i/1440%28, i/60%24, i%60),
	).Replace(string(data)))
}

// shape is one of the two ways in which a server holds an object.
type shape struct {
	name   string
	stored func(t testing.TB, i int) []byte
	decode func(t testing.TB, stored []byte) runtime.Object
}

func (s shape) pod(t testing.TB, i int) runtime.Object { return s.decode(t, s.stored(t, i)) }

var shapes = []shape{{
	name: "typed",
	stored: func(t testing.TB, i int) []byte {
		var pod corev1.Pod
		expect.NoError(t, json.Unmarshal(podJSON(t, i), &pod))
		data, err := pod.Marshal()
		expect.NoError(t, err)
		return data
	},
	decode: func(t testing.TB, stored []byte) runtime.Object {
		pod := &corev1.Pod{}
		expect.NoError(t, pod.Unmarshal(stored))
		return pod
	},
}, {
	name:   "unstructured",
	stored: podJSON,
	decode: func(t testing.TB, stored []byte) runtime.Object {
		u := &unstructured.Unstructured{}
		expect.NoError(t, json.Unmarshal(stored, &u.Object))
		return u
	},
}}

func key(i int) string { return fmt.Sprint("/pods/", i) }
