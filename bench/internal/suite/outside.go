package suite

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/rpc"
	"os"
	"runtime"
	"sync"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/crowsnest/crowsnest/bench/internal/dataset"
)

// Outside is the driver as a contender process sees it, through net/rpc.
type Outside struct {
	ctx    context.Context
	etcd   *clientv3.Client
	corpus *dataset.Corpus

	mu      sync.Mutex // Guards the fields below.
	stored  map[dataset.Dataset]*stored
	job     Job
	figures map[string]Figure
	failure error
	crowd   *followers // from Follow until Leave
}

// A Figure is one measurement of one row.
type Figure struct {
	Row    string
	Value  float64
	Detail string
}

// None stands for the argument or the reply of a method that has none.
type None bool

func newOutside(ctx context.Context, endpoint string, corpus *dataset.Corpus) (*Outside, error) {
	etcd, err := clientv3.New(clientv3.Config{Endpoints: []string{endpoint}, Logger: zap.NewNop()})
	return &Outside{ctx: ctx, etcd: etcd, corpus: corpus, stored: map[dataset.Dataset]*stored{}}, err
}

// serve runs one contender process to its end, and returns a figure for each of the job's rows.
func (o *Outside) serve(job Job, logs *os.File) (_ map[string]Figure, err error) {
	defer func() {
		if err != nil {
			o.forget(job.Dataset)
		}
	}()
	if err := o.compact(); err != nil {
		return nil, fmt.Errorf("compacting etcd: %w", err)
	}
	o.mu.Lock()
	o.job, o.figures, o.failure = job, map[string]Figure{}, nil
	o.mu.Unlock()
	server := rpc.NewServer()
	if err := server.Register(o); err != nil {
		return nil, err
	}

	ctx, cancel := context.WithTimeout(o.ctx, job.timeout)
	defer cancel()
	dir, err := os.MkdirTemp("", "crowsnest-bench-")
	if err != nil {
		return nil, err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	cmd, link, err := startChild(ctx, contenderRole, dir, logs)
	if err != nil {
		return nil, err
	}
	server.ServeConn(link)
	err = cmd.Wait()

	o.mu.Lock()
	defer o.mu.Unlock()
	switch {
	case o.failure != nil:
		return nil, o.failure
	case ctx.Err() != nil:
		return nil, fmt.Errorf("not finished after %s", job.timeout)
	case err != nil:
		return nil, fmt.Errorf("the process failed: %w", err)
	}
	for _, row := range job.rows {
		if _, ok := o.figures[row.ID]; !ok {
			return nil, fmt.Errorf("no figure was recorded for %s", row.ID)
		}
	}
	return o.figures, nil
}

// compact gives every contender an etcd without history, and a driver with no collection due.
func (o *Outside) compact() error {
	response, err := o.etcd.Get(o.ctx, otherKey)
	if err != nil {
		return err
	}
	_, err = o.etcd.Compact(o.ctx, response.Header.Revision, clientv3.WithCompactPhysical())
	if errors.Is(err, rpctypes.ErrCompacted) {
		return nil
	}
	runtime.GC()
	return err
}

// Job tells the contender what to do.
func (o *Outside) Job(_ None, job *Job) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	*job = o.job
	return nil
}

// Record takes a figure. It counts only if the process goes on to pass every check.
func (o *Outside) Record(figure Figure, _ *None) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.figures[figure.Row] = figure
	for _, row := range o.job.rows {
		if row.ID == figure.Row {
			log.Printf("    %-22s %s %s", row.ID, row.Unit.Format(figure.Value), figure.Detail)
		}
	}
	return nil
}

// Fail voids the process's figures.
func (o *Outside) Fail(reason string, _ *None) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.failure = errors.New(reason)
	return nil
}
