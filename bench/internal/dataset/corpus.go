package dataset

import (
	"fmt"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/crowsnest/crowsnest/bench/internal/check"
)

// A Corpus is a set of sample objects of one kind.
type Corpus struct {
	Kind schema.GroupVersionKind
	// Source describes the file that the samples came from. It is empty for the built-in ones.
	Source string
	// Managed is false if no sample has managed fields.
	Managed bool

	templates []template
}

func newCorpus(samples []*unstructured.Unstructured) (*Corpus, error) {
	c := &Corpus{Kind: samples[0].GroupVersionKind()}
	for i, sample := range samples {
		c.Managed = c.Managed || len(sample.GetManagedFields()) > 0
		t, err := newTemplate(sample)
		if err == nil {
			c.templates = append(c.templates, t)
			_, err = c.Value(c.Dataset(c.Shapes()[0], len(samples)), check.Stamp{Index: i})
		}
		if err != nil {
			return nil, fmt.Errorf("%s %q: %w", c.Kind.Kind, sample.GetName(), err)
		}
	}
	return c, nil
}

// Samples is the number of sample objects.
func (c *Corpus) Samples() int { return len(c.templates) }

// MeanBytes is the size of the average object as JSON.
func (c *Corpus) MeanBytes() (size int) {
	for i := range c.templates {
		size += len(c.replica(c.Dataset(Unstructured, c.Samples()), i).render())
	}
	return size / c.Samples()
}

// Shapes returns the shapes that the samples can take, starting with the one they have in a cluster.
func (c *Corpus) Shapes() []Shape {
	if scheme.Scheme.Recognizes(c.Kind) {
		return []Shape{Typed, Unstructured}
	}
	return []Shape{Unstructured}
}

// Dataset returns a collection of the given number of objects.
func (c *Corpus) Dataset(shape Shape, objects int) Dataset {
	kinds := map[Shape]schema.GroupVersionKind{Typed: c.Kind, Unstructured: custom, Small: configMap, Secrets: secret}
	return Dataset{Shape: shape, Kind: kinds[shape], Objects: objects}
}

// Name returns the namespace and the name of object i.
func (c *Corpus) Name(d Dataset, i int) types.NamespacedName { return c.replica(d, i).name() }

// Value returns the object that the stamp names, as etcd stores it.
func (c *Corpus) Value(d Dataset, stamp check.Stamp) ([]byte, error) { return c.Updated(d, stamp, 0) }

// Updated is Value after some status updates. Each flips the object's last condition, if it has any,
// and moves that condition's time and the time of its last manager.
func (c *Corpus) Updated(d Dataset, stamp check.Stamp, updates int) ([]byte, error) {
	r := c.replica(d, stamp.Index)
	r.stamp, r.updates = stamp, updates
	var object runtime.Object
	switch d.Shape {
	case Unstructured:
		return r.render(), nil
	case Small:
		object = r.configMap()
	case Secrets:
		object = &corev1.Secret{ObjectMeta: r.plainMeta(), Type: corev1.SecretTypeOpaque, Data: map[string][]byte{"key": r.own("key").bytes(4096)}}
	default:
		var err error
		if object, err = scheme.Scheme.New(d.Kind); err != nil {
			return nil, err
		}
		if err := json.Unmarshal(r.render(), object); err != nil {
			return nil, err
		}
	}
	object.GetObjectKind().SetGroupVersionKind(d.Kind)
	return runtime.Encode(protobuf.NewSerializer(nil, nil), object)
}

// plainMeta is the metadata of the shapes that take only their names from the corpus.
func (r replica) plainMeta() metav1.ObjectMeta {
	name := r.name()
	return metav1.ObjectMeta{
		Namespace:         name.Namespace,
		Name:              name.Name,
		UID:               types.UID(r.own("uid").uid()),
		CreationTimestamp: metav1.NewTime(epoch.Add(r.age())),
		Labels:            map[string]string{IDLabel: strconv.Itoa(r.index), "app.kubernetes.io/name": r.workloadName()},
		Annotations:       map[string]string{stampAnnotation: r.stamp.String()},
	}
}

func (r replica) configMap() *corev1.ConfigMap {
	meta, settings := r.plainMeta(), r.shared("settings")
	return &corev1.ConfigMap{ObjectMeta: meta, Data: map[string]string{
		"endpoint": "https://" + r.workloadName() + "." + meta.Namespace + ".svc.cluster.local:8443",
		"holder":   r.own("holder").uid(),
		"settings": fmt.Sprintf("logLevel: %s\nworkers: %d\nchecksum: %s\n", settings.pick("info", "debug"), settings.IntN(64), settings.hex(64)),
	}}
}

// epoch is when the built-in objects were made.
var epoch = time.Date(2026, time.March, 2, 9, 0, 0, 0, time.UTC)
