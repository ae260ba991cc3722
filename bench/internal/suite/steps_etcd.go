package suite

import (
	"errors"
	"fmt"
	"time"

	"k8s.io/apiserver/pkg/registry/generic"

	"github.com/crowsnest/crowsnest/bench/internal/check"
	"github.com/crowsnest/crowsnest/bench/internal/dataset"
	"github.com/crowsnest/crowsnest/bench/internal/report"
	"github.com/crowsnest/crowsnest/bench/internal/server"
	"github.com/crowsnest/crowsnest/cacher"
)

// idleResources opens empty custom resources beside the trial's own, and leaves them all alone while
// another is written ten times a second. Afterwards each must still answer a consistent list.
func idleResources(t *trial) error {
	wrap := t.wrap
	if t.Contender == report.Crowsnest {
		caches, err := cacher.Of(t.server.Getter)
		if err != nil {
			return err
		}
		wrap = func(stock generic.RESTOptions) generic.RESTOptionsGetter { return caches.Wrap(stock) }
	}
	others := make([]trial, t.many(1000)-1)
	for i := range others {
		d := dataset.Dataset{Shape: dataset.Unstructured, Kind: dataset.Custom}
		d.Kind.Group = fmt.Sprintf("idle%d.example.com", i)
		s, err := server.New(server.Config{Etcd: t.Etcd.URL, Dataset: d, Wrap: wrap})
		if err != nil {
			return err
		}
		others[i].Dataset, others[i].server = d, s
	}
	for _, other := range others {
		for other.server.Store.ReadinessCheck() != nil {
			time.Sleep(10 * time.Millisecond)
		}
	}
	churn := func(d time.Duration) error { return t.ask("Churn", Churn{Duration: t.long(d), PerSecond: 10}, nil) }
	if err := churn(5 * time.Second); err != nil {
		return err
	}
	c, err := t.measure("", func() error { return churn(20 * time.Second) })
	if err != nil {
		return err
	}
	err = parallel(len(others), func(i int) error {
		return others[i].read(others[i].collectionPath(), jsonFormat, check.Tally{})
	})
	return errors.Join(err, t.recordWithEtcd(0, c, c.wall))
}

// bulkDataset has 40,000 keys to delete at the default size, and object 0.
func bulkDataset(d dataset.Dataset) dataset.Dataset {
	d.Objects, d.KeyBytes = 4*d.Objects+1, 70
	return d
}

func bulkDeletion(t *trial) error {
	var deleted int
	var next []check.Stamp
	c, err := t.measure("", func() (err error) {
		if err := t.ask("DeleteAllButLone", t.Dataset, &deleted); err != nil {
			return err
		}
		next, err = t.write(Writes{Indexes: []int{0}})
		return err
	})
	if err != nil {
		return err
	}
	if deleted != t.Dataset.Objects-1 {
		return fmt.Errorf("%d keys were deleted, want %d", deleted, t.Dataset.Objects-1)
	}
	if err := t.read(t.collectionPath()+"?resourceVersion=0", jsonFormat, check.TallyOf(next...)); err != nil {
		return err
	}
	// The final checks, and later processes, expect every object. Stock may serve a part of
	// one revision, so a write of its own has to follow the batch.
	if err := t.ask("Write", Writes{Dataset: t.Dataset, Indexes: sequence(t.Dataset.Objects, t.Dataset.Objects), Batched: true}, nil); err != nil {
		return err
	}
	_, err = t.write(Writes{Indexes: []int{0}})
	return errors.Join(err, t.recordWithEtcd(0, c, 1), t.ask("Record", Figure{Row: t.step.rows[1].id, Value: c.wall}, nil))
}
