package suite

import (
	"context"
	"errors"
	"fmt"
	"net/rpc"
	"os"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/feature"

	"github.com/crowsnest/crowsnest/bench/internal/check"
	"github.com/crowsnest/crowsnest/bench/internal/report"
	"github.com/crowsnest/crowsnest/bench/internal/server"
	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/localkube"
)

// A trial is the state of a contender process.
type trial struct {
	Job
	driver *rpc.Client
	// subject is the process that is measured.
	subject subject
	// step is the one being taken.
	step step
	// baseHeap is the live heap before any store existed.
	baseHeap float64

	// A whole-server scenario has kube, and any other has server.
	kube   *localkube.Server
	server *server.Server
	// fill is what it cost to make server ready.
	fill cost
	// beforeStart is a revision that has all objects, and is older than any fill of the kube-apiserver's.
	beforeStart int64
	// ordinaryPeak is its peak RSS after JSON lists.
	ordinaryPeak float64
	// warmed has the kinds of request for which it has sent all objects.
	warmed map[warmth]bool
}

func runContender() error {
	t := &trial{subject: self{}, warmed: map[warmth]bool{}, driver: rpc.NewClient(pipe{lifeline{}, os.Stdout})}
	if err := t.ask("Job", None(false), &t.Job); err != nil {
		return err
	}
	t.scenario = sections[t.Section].scenarios[t.Scenario]
	err := t.run()
	if err != nil {
		_ = t.ask("Fail", err.Error(), nil)
	}
	return err
}

func (t *trial) run() error {
	t.step = t.scenario.steps[t.Steps[0]]
	if err := t.ask("Load", t.Dataset, nil); err != nil {
		return err
	}
	if t.scenario.whole {
		return t.runWhole()
	}
	t.baseHeap = liveHeap()
	if err := t.open(); err != nil {
		return fmt.Errorf("opening the store: %w", err)
	}
	if err := t.takeSteps(); err != nil {
		return err
	}
	if err := errors.Join(t.checkComplete(), t.checkContent()); err != nil {
		return fmt.Errorf("checking content: %w", err)
	}
	return nil
}

func (t *trial) takeSteps() error {
	for _, i := range t.Steps {
		t.step = t.scenario.steps[i]
		if err := t.step.run(t); err != nil {
			return fmt.Errorf("%s: %w", t.step.rows[0].id, err)
		}
	}
	return nil
}

// open creates the store, and waits until it is ready.
func (t *trial) open() (err error) {
	t.fill, err = t.measure("fill", func() (err error) {
		t.server, err = server.New(server.Config{Etcd: t.Etcd, Dataset: t.Dataset, Wrap: t.wrap})
		for err == nil && t.server.Store.ReadinessCheck() != nil {
			time.Sleep(2 * time.Millisecond)
		}
		return err
	})
	// Stock refuses watch-lists until its check of etcd's version, made in the background, is done.
	for err == nil && !feature.DefaultFeatureSupportChecker.Supports(storage.RequestWatchProgress) {
		time.Sleep(time.Millisecond)
	}
	return err
}

// wrap is the only place where the contenders' configurations differ.
func (t *trial) wrap(stock generic.RESTOptions) generic.RESTOptionsGetter {
	switch {
	case t.Contender == report.Stock:
		return stock
	case t.scenario.backend:
		return cacher.Wrap(stock, cacher.WithBackend(generic.UndecoratedStorage))
	default:
		return cacher.Wrap(stock)
	}
}

// ask calls a method of Outside.
func (t *trial) ask(method string, argument, reply any) error {
	return t.driver.Call("Outside."+method, argument, reply)
}

// record takes one value for each of the step's rows.
func (t *trial) record(values ...float64) error {
	for i, value := range values {
		if err := t.ask("Record", Figure{Row: t.step.rows[i].id, Value: value}, nil); err != nil {
			return err
		}
	}
	return nil
}

// recordQuotient records above ÷ below, both in bytes, for the step's only row.
func (t *trial) recordQuotient(above, below float64) error {
	detail := report.Bytes.Format(above) + " ÷ " + report.Bytes.Format(below)
	return t.ask("Record", Figure{Row: t.step.rows[0].id, Value: above / below, Detail: detail}, nil)
}

// stamps returns the stamp that etcd holds for each object.
func (t *trial) stamps() (stamps []check.Stamp, err error) {
	err = t.ask("Stamps", t.Dataset, &stamps)
	return stamps, err
}

// contents returns the tally of the whole collection.
func (t *trial) contents() (check.Tally, error) {
	stamps, err := t.stamps()
	return check.TallyOf(stamps...), err
}

// write has the driver rewrite objects, and returns once the cache holds the last of them.
func (t *trial) write(w Writes) (stamps []check.Stamp, err error) {
	w.Dataset = t.Dataset
	if err := t.ask("Write", w, &stamps); err != nil {
		return nil, err
	}
	last := stamps[len(stamps)-1]
	paths, err := t.objectPaths(last.Index)
	if err != nil {
		return nil, err
	}
	for {
		got, err := t.fetch(t.request(context.Background(), paths[0]+"?resourceVersion=0", t.nativeFormat()))
		if err != nil || got.Tally == check.TallyOf(last) {
			return stamps, err
		}
		time.Sleep(10 * time.Millisecond)
	}
}

// many shrinks a number of watchers or writes in a quick run.
func (t *trial) many(n int) int {
	if t.Quick {
		return max(n/20, 5)
	}
	return n
}

// long shrinks a duration in a quick run.
func (t *trial) long(d time.Duration) time.Duration {
	if t.Quick {
		return d / 20
	}
	return d
}

// parallel calls f(0) to f(n-1) at once, and returns the first error when all have ended.
func parallel(n int, f func(i int) error) error {
	var group errgroup.Group
	for i := range n {
		group.Go(func() error { return f(i) })
	}
	return group.Wait()
}

// sequence returns n indexes that count up from 0 and start again at limit.
func sequence(n, limit int) []int {
	indexes := make([]int, n)
	for i := range indexes {
		indexes[i] = i % limit
	}
	return indexes
}
