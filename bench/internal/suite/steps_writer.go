package suite

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/internal/memory"
	"github.com/crowsnest/crowsnest/internal/telemetry"
	"github.com/crowsnest/crowsnest/watchcache"
)

// writerRate drives a bare watchcache that holds a hundred copies of the dataset. It times Apply
// alone: entries are made beforehand, as other goroutines make them in a server.
func writerRate(t *trial) error {
	w, err := t.newWriter(100)
	if err != nil {
		return err
	}
	defer w.cache.Close(nil)
	var rates []float64
	for _, batch := range []int{100, 1} {
		changes, err := w.changes(5 * t.Dataset.Objects)
		if err != nil {
			return err
		}
		c, err := t.measure(strconv.Itoa(batch), func() error {
			for some := range slices.Chunk(changes, batch) {
				if err := w.cache.Apply(some, some[len(some)-1].Revision); err != nil {
					return err
				}
			}
			return nil
		})
		if err != nil {
			return err
		}
		rates = append(rates, float64(len(changes))/c.wall)
	}
	if stats := w.cache.Stats(); stats.Entries != w.objects || stats.Revision != w.revision {
		return fmt.Errorf("the cache has %d objects at revision %d, want %d at %d", stats.Entries, stats.Revision, w.objects, w.revision)
	}
	return t.record(rates...)
}

// A writer stands in for a feed from etcd.
type writer struct {
	cache    *watchcache.Cache
	samples  []runtime.Object
	objects  int
	revision int64
}

func (t *trial) newWriter(copies int) (*writer, error) {
	var values [][]byte
	if err := t.ask("Values", Writes{Dataset: t.Dataset, Indexes: sequence(t.Dataset.Objects, t.Dataset.Objects)}, &values); err != nil {
		return nil, err
	}
	samples, err := t.decodeAll(values)
	if err != nil {
		return nil, err
	}
	resource, budget := t.Dataset.Resource().GroupResource(), memory.NewBudget(1<<30)
	w := &writer{samples: samples, objects: copies * len(samples), cache: watchcache.New(watchcache.Config{
		ObjectConfig: watchcache.ObjectConfig{Resource: resource, NewFunc: t.server.Store.New, GetAttrs: storage.DefaultNamespaceScopedAttr},
		WatchOptions: watchcache.WatchOptions{Prefix: "/configmaps/", BookmarkInterval: time.Minute},
		History:      watchcache.HistoryLimits{Window: 75 * time.Second, MaxEvents: 100 << 10},
		Budget:       budget, EncodedIdle: time.Minute, Metrics: telemetry.Acquire(resource, budget).Cached(nil),
	})}
	entries := make([]*watchcache.Entry, w.objects)
	for i := range entries {
		if entries[i], err = w.next(i); err != nil {
			w.cache.Close(err)
			return nil, err
		}
	}
	slices.SortFunc(entries, func(a, b *watchcache.Entry) int { return strings.Compare(a.Key(), b.Key()) })
	w.cache.Load(entries)
	w.cache.Start(w.revision)
	return w, nil
}

// next returns object i at a new revision.
func (w *writer) next(i int) (*watchcache.Entry, error) {
	w.revision++
	object := w.samples[i%len(w.samples)].(*corev1.ConfigMap).DeepCopy()
	object.Name += "-" + strconv.Itoa(i/len(w.samples))
	object.ResourceVersion = strconv.FormatInt(w.revision, 10)
	object.Data["holder"] = object.ResourceVersion
	return w.cache.NewEntry("/configmaps/"+object.Namespace+"/"+object.Name, w.revision, object.Size(), object)
}

// changes returns updates of n objects, in no order of their keys.
func (w *writer) changes(n int) ([]watchcache.Change, error) {
	changes := make([]watchcache.Change, n)
	for k, i := range rand.New(rand.NewPCG(uint64(w.revision), 0)).Perm(w.objects)[:n] {
		entry, err := w.next(i)
		if err != nil {
			return nil, err
		}
		changes[k] = watchcache.Change{Key: entry.Key(), Revision: w.revision, Entry: entry}
	}
	return changes, nil
}
