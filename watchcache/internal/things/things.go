// Package things is the objects and selectors that the tests of the cache's parts use.
package things

import (
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/watchcache/internal/entry"
	"github.com/crowsnest/crowsnest/watchcache/internal/selector"
)

// Thing is the type of the objects, whose keys start with Prefix.
type Thing = metav1.PartialObjectMetadata

const Prefix = "/things/"

// Config describes things.
func Config() entry.Config {
	return entry.Config{Resource: schema.GroupResource{Resource: "things"}, NewFunc: func() runtime.Object { return &Thing{} }, GetAttrs: attrsOf}
}

// attrsOf offers generateName as the field "node".
func attrsOf(obj runtime.Object) (labels.Set, fields.Set, error) {
	o := obj.(*Thing)
	return o.Labels, fields.Set{"metadata.name": o.Name, "metadata.namespace": o.Namespace, "node": o.GenerateName}, nil
}

// New takes "namespace/name" and "a=b,c=d".
func New(path, labelSet string) *Thing {
	namespace, name, _ := strings.Cut(path, "/")
	set, err := labels.ConvertSelectorToLabelsMap(labelSet)
	if err != nil {
		panic(err)
	}
	return &Thing{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, UID: types.UID(path), Labels: set}}
}

func Key(o *Thing) string { return Prefix + o.Namespace + "/" + o.Name }

// Selector selects by label under the key, or if that does not end with a slash, the key itself.
func Selector(t *testing.T, key, label string) *selector.Selector {
	t.Helper()
	s, _ := Probed(t, key, label)
	return s
}

// Absent is a selector of n requirements that every thing meets.
func Absent(name string, n int) string {
	requirements := make([]string, n)
	for i := range requirements {
		requirements[i] = fmt.Sprintf("!%s%d", name, i)
	}
	return strings.Join(requirements, ",")
}

// Probe is a label selector that counts its evaluations, and makes each wait for Gate unless that is nil.
type Probe struct {
	labels.Selector
	Evaluations atomic.Int64
	Gate        chan struct{}
}

func (p *Probe) Matches(l labels.Labels) bool {
	p.Evaluations.Add(1)
	if p.Gate != nil {
		<-p.Gate
	}
	return p.Selector.Matches(l)
}

func selecting(t *testing.T, key string, label labels.Selector) *selector.Selector {
	t.Helper()
	s, err := selector.New(key, strings.HasSuffix(key, "/"), storage.SelectionPredicate{Label: label})
	expect.NoError(t, err)
	return s
}

// Probed is Selector with a Probe.
func Probed(t *testing.T, key, label string) (*selector.Selector, *Probe) {
	t.Helper()
	parsed, err := labels.Parse(label)
	expect.NoError(t, err)
	p := &Probe{Selector: parsed}
	return selecting(t, key, p), p
}

// Entry makes one of a copy of the thing.
func Entry(t *testing.T, factory *entry.Factory, o *Thing, revision int64) *entry.Entry {
	t.Helper()
	e, err := factory.New(Key(o), revision, 100, o.DeepCopy(), nil)
	expect.NoError(t, err)
	return e
}

func ManyLabels(n int) labels.Set {
	set := labels.Set{}
	for i := range n {
		set[fmt.Sprint("a", i)] = fmt.Sprint(i)
	}
	return set
}
