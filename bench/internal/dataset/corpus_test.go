package dataset

import (
	"bytes"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/validation"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/crowsnest/crowsnest/bench/internal/check"
	"github.com/crowsnest/crowsnest/internal/expect"
)

var builtinOnce = sync.OnceValues(Builtin)

func builtin(t *testing.T) *Corpus {
	t.Helper()
	c, err := builtinOnce()
	expect.NoError(t, err)
	return c
}

// typed returns object i of a corpus of a built-in kind.
func typed[T runtime.Object](t *testing.T, c *Corpus, i int) T {
	t.Helper()
	value, err := c.Value(c.Dataset(Typed, i+1), check.Stamp{Index: i})
	expect.NoError(t, err)
	object, err := runtime.Decode(scheme.Codecs.UniversalDeserializer(), value)
	expect.NoError(t, err)
	return object.(T)
}

func TestEveryShapeIsStampedAndRepeatable(t *testing.T) {
	c := builtin(t)
	again, err := Builtin()
	expect.NoError(t, err)
	for _, shape := range Shapes {
		d, want := c.Dataset(shape, 1_000_000), check.Stamp{Index: 999_999, Written: 5}
		value, err := c.Value(d, want)
		expect.NoError(t, err)
		if got, _, _ := check.Cut(value[:min(len(value), 1024)]); got != want {
			t.Errorf("%s: the start of the value has the stamp %v, want %v", shape, got, want)
		}
		if second, _ := again.Value(d, want); !bytes.Equal(value, second) {
			t.Errorf("%s: two corpora give different bytes", shape)
		}
		if bytes.Contains(value, []byte("@@")) || shape == Unstructured && !json.Valid(value) {
			t.Errorf("%s: the value is damaged: %q", shape, value)
		}
		if shape == Small && len(value) >= 1000 {
			t.Errorf("a small object takes %d bytes", len(value))
		}
	}
}

func TestAStatusUpdateChangesOneConditionAndItsManager(t *testing.T) {
	c := builtin(t)
	value, err := c.Updated(c.Dataset(Typed, 1), check.Stamp{}, 1)
	expect.NoError(t, err)
	before, after := typed[*corev1.Pod](t, c, 0), &corev1.Pod{}
	expect.NoError(t, runtime.DecodeInto(scheme.Codecs.UniversalDeserializer(), value, after))
	ready, kubelet := &after.Status.Conditions[3], &after.ManagedFields[1]
	if ready.Status != corev1.ConditionFalse || !ready.LastTransitionTime.After(before.Status.Conditions[3].LastTransitionTime.Time) || !kubelet.Time.Equal(&ready.LastTransitionTime) {
		t.Errorf("got the condition %v, managed at %v", ready, kubelet.Time)
	}
	*ready, *kubelet = before.Status.Conditions[3], before.ManagedFields[1]
	if diff := cmp.Diff(before, after); diff != "" {
		t.Errorf("more has changed:\n%s", diff)
	}
}

func TestKeysAreDistinct(t *testing.T) {
	c := builtin(t)
	d, keys := c.Dataset(Small, 40_001), map[string]bool{}
	for i := range d.Objects {
		keys[d.Key(c.Name(d, i))] = true
	}
	if len(keys) != d.Objects {
		t.Errorf("%d objects have %d keys", d.Objects, len(keys))
	}
}

func TestPodsDifferAsReplicasDo(t *testing.T) {
	c := builtin(t)
	own, sizes, images := map[string]bool{}, map[string]int{}, map[string]string{}
	for i := range 25 * c.Samples() {
		pod := typed[*corev1.Pod](t, c, i)
		if errs := validation.ValidateObjectMeta(&pod.ObjectMeta, true, validation.NameIsDNSSubdomain, field.NewPath("metadata")); len(errs) > 0 {
			t.Fatal(errs)
		}
		owner, container := string(pod.OwnerReferences[0].UID), pod.Status.ContainerStatuses[0]
		managed := map[string]string{}
		for _, entry := range pod.ManagedFields {
			fields, err := json.Marshal(entry.FieldsV1)
			expect.NoError(t, err)
			managed[entry.Manager] = string(fields)
		}
		if !strings.Contains(managed["kube-controller-manager"], owner) || !strings.Contains(managed["kubelet"], pod.Status.PodIP) {
			t.Fatalf("the managed fields lack the owner %s or the address %s: %v", owner, pod.Status.PodIP, managed)
		}
		for _, value := range []string{string(pod.UID), pod.Status.PodIP, container.ContainerID} {
			if own[value] {
				t.Fatalf("two Pods have %s", value)
			}
			own[value] = true
		}
		if sizes[owner]++; sizes[owner] > 1 && images[owner] != container.ImageID {
			t.Fatalf("the replicas of %s have different images", owner)
		}
		images[owner] = container.ImageID
	}
	if got, want := slices.Compact(slices.Sorted(maps.Values(sizes))), []int{1, 2, 4, 6, 10}; !slices.Equal(got, want) {
		t.Errorf("the workloads have the sizes %v, want %v", got, want)
	}
	if distinct := slices.Compact(slices.Sorted(maps.Values(images))); len(distinct) != len(sizes) {
		t.Errorf("%d workloads have %d images", len(sizes), len(distinct))
	}
}
