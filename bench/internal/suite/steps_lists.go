package suite

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/crowsnest/crowsnest/bench/internal/check"
	"github.com/crowsnest/crowsnest/bench/internal/report"
)

func firstList(t *trial) error {
	want, err := t.contents()
	if err != nil {
		return err
	}
	c, err := t.measure("", func() error { return t.read(t.collectionPath(), jsonFormat, want) })
	return errors.Join(err, t.record(c.cpu))
}

func firstWatchList(format string) func(*trial) error {
	return func(t *trial) error {
		want, err := t.contents()
		if err != nil {
			return err
		}
		c, err := t.measure("", func() error { return t.watchList(format, want) })
		return errors.Join(err, t.record(c.cpu))
	}
}

func repeatedList(t *trial) error {
	want, err := t.contents()
	if err != nil {
		return err
	}
	list := func() error { return t.read(t.collectionPath(), jsonFormat, want) }
	if err := list(); err != nil {
		return err
	}
	cpu, err := t.cpuPerCall(2*time.Second, list)
	return errors.Join(err, t.record(cpu))
}

func consistentLists(t *trial) error {
	var stamps []check.Stamp
	list := func() error { return t.read(t.lonePath(), jsonFormat, check.TallyOf(stamps...)) }
	// Each of these lists must show a write that was acknowledged just before it.
	for range 3 {
		if err := t.ask("Write", Writes{Dataset: t.Dataset, Indexes: []int{0}}, &stamps); err != nil {
			return err
		}
		if err := list(); err != nil {
			return err
		}
	}
	stopChurn := t.churn()
	each, err := t.latencies(list)
	if err := errors.Join(err, stopChurn()); err != nil {
		return err
	}
	median, _ := report.Series{Values: each}.Median()
	return t.record(median)
}

// latencies has eight callers repeat call for three seconds, and returns the seconds that each call took.
// Stock releases its readers together every 100 ms, so random pauses spread the callers over that period.
func (t *trial) latencies(call func() error) ([]float64, error) {
	byCaller := make([][]float64, 8)
	_, err := t.measure("", func() error {
		end := time.Now().Add(t.long(3 * time.Second))
		return parallel(len(byCaller), func(caller int) error {
			random := rand.New(rand.NewPCG(uint64(t.Repetition), uint64(caller)))
			for len(byCaller[caller]) == 0 || time.Now().Before(end) {
				start := time.Now()
				if err := call(); err != nil {
					return err
				}
				byCaller[caller] = append(byCaller[caller], time.Since(start).Seconds())
				time.Sleep(time.Duration(random.Int64N(int64(100 * time.Millisecond))))
			}
			return nil
		})
	})
	return slices.Concat(byCaller...), err
}

// churn has the driver write another resource until stop.
func (t *trial) churn() (stop func() error) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() {
		var err error
		for err == nil && ctx.Err() == nil {
			err = t.ask("Churn", 100*time.Millisecond, nil)
		}
		done <- err
	}()
	return func() error {
		cancel()
		return <-done
	}
}
