package compact

import (
	"bytes"
	"crypto/sha256"
	"fmt"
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
// show that an object that is kept decoded is copied through DeepCopyObject.
type holder[T any] struct{ Value T }

func hold[T any](v T) runtime.Object { return &holder[T]{v} }

func (*holder[T]) GetObjectKind() schema.ObjectKind { return schema.EmptyObjectKind }
func (h *holder[T]) DeepCopyObject() runtime.Object { return &holder[T]{h.Value} }

func isKept(v *Packed) bool { return v.storedAs == asDecoded }

// newPacker fails the test if the packer's own check finds a mismatch.
func newPacker(t testing.TB) *Packer {
	return NewPacker(func(err error) { t.Error(err) })
}

func checkUnpack(t testing.TB, v *Packed, identity string, want runtime.Object) {
	t.Helper()
	if isKept(v) {
		t.Errorf("%T was kept whole, not packed", want)
	} else if path, differs := difference(reflect.ValueOf(want), reflect.ValueOf(v.Unpack(identity))); differs {
		t.Errorf("unpacked and original differ at %T%s", want, path)
	}
}

// everyWay packs obj for one sibling after another, which leads to a base unless it is tiny, and
// then as the next version of the first and the last. It calls visit with each result. A Pack that
// keeps obj fails the tests, so it is safe to go on using obj.
func everyWay(p *Packer, obj runtime.Object, visit func(v *Packed, identity string)) {
	const siblings = 6
	for i := range siblings {
		v := p.Pack(key(i), obj, nil)
		visit(v, key(i))
		if i == 0 || i == siblings-1 {
			visit(p.Pack(key(i), obj, v), key(i))
		}
	}
}

func roundTrip(t testing.TB, p *Packer, obj runtime.Object) {
	t.Helper()
	everyWay(p, obj, func(v *Packed, identity string) { checkUnpack(t, v, identity, obj) })
}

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
