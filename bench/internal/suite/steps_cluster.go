package suite

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/crowsnest/crowsnest/bench/internal/cluster"
	"github.com/crowsnest/crowsnest/bench/internal/dataset"
	"github.com/crowsnest/crowsnest/bench/internal/report"
)

// clusterTime outlasts history, and has room for some of the collections that the server starts by itself.
const clusterTime = 80 * time.Second

// inCluster gives the scenario a part of etcd to itself, and scales the number of Pods.
func inCluster(name string, factor float64) func(dataset.Dataset) dataset.Dataset {
	return func(d dataset.Dataset) dataset.Dataset {
		d.Cluster, d.Objects = name, max(int(float64(d.Objects)*factor), 4*contentSample)
		return d
	}
}

// seedCluster returns the clients of a server that has started on the whole cluster.
func (t *trial) seedCluster(ctx context.Context) (*cluster.Cluster, error) {
	pods, err := t.objectPaths(sequence(t.Dataset.Objects, t.Dataset.Objects)...)
	if err != nil {
		return nil, err
	}
	seeder, err := cluster.New(t.kube, pods)
	if err == nil {
		err = seeder.Seed(ctx)
	}
	// The restart keeps the seeding out of the peak RSS, which a quick run does not care about.
	if err == nil && !t.Quick {
		err = t.relaunch()
	}
	if err == nil {
		err = errors.Join(t.kube.AwaitReady(ctx), t.awaitFill())
	}
	if err != nil {
		return nil, err
	}
	return cluster.New(t.kube, pods)
}

func runningCluster(duration time.Duration) func(*trial) error {
	return func(t *trial) error { return t.runCluster(t.long(duration)) }
}

// runCluster records memory in use, peak RSS, CPU per second, and the memory of one watch.
func (t *trial) runCluster(duration time.Duration) error {
	ctx := context.Background()
	c, err := t.seedCluster(ctx)
	if err != nil {
		return err
	}
	defer c.Close()
	server := kubeProcess{Server: t.kube}
	if err := c.StartControllers(ctx); err != nil {
		return err
	}
	before, err := server.footprint()
	if err != nil {
		return err
	}
	watches, err := c.StartNodes(ctx)
	if err != nil {
		return err
	}
	open, err := server.footprint()
	if err != nil {
		return err
	}
	var events int
	cost, err := t.measure("", func() (err error) {
		events, err = c.Run(ctx, duration)
		return err
	})
	peak, err1 := peakRSS(t.kube.PID)
	after, err2 := server.footprint()
	if err := errors.Join(err, err1, err2); err != nil {
		return err
	}
	perWatch := footprint{heap: (open.heap - before.heap) / float64(watches), stacks: (open.stacks - before.stacks) / float64(watches)}
	for i, figure := range []Figure{
		after.figure(), {Value: peak}, {Value: cost.cpu / cost.wall, Detail: fmt.Sprintf("%d events", events)}, perWatch.figure(),
	}[:len(t.step.rows)] {
		figure.Row = t.step.rows[i].id
		err = errors.Join(err, t.ask("Record", figure, nil))
	}
	return err
}

func (m footprint) figure() Figure {
	return Figure{Value: m.heap + m.stacks, Detail: report.Bytes.Format(m.stacks) + " in stacks"}
}

// clusterSecret measures a request that is authorized from the server's informers.
func clusterSecret(t *trial) error {
	ctx, n := context.Background(), t.many(4000)
	c, err := t.seedCluster(ctx)
	if err != nil {
		return err
	}
	defer c.Close()
	get, err := c.SecretRequest(ctx)
	if err != nil {
		return err
	}
	cost, err := t.measure("", func() (err error) {
		for i := 0; err == nil && i < n; i++ {
			err = get(ctx)
		}
		return err
	})
	return errors.Join(err, t.record(cost.cpu/float64(n)))
}
