package suite

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"time"

	"github.com/crowsnest/crowsnest/bench/internal/check"
	"github.com/crowsnest/crowsnest/bench/internal/dataset"
	"github.com/crowsnest/crowsnest/bench/internal/report"
)

const callers = 8

// A pause is the time between one call and the next.
type pause func(*rand.Rand) time.Duration

func nonstop(*rand.Rand) time.Duration { return 0 }

// polling is the worst case for stock, which releases its readers together every 100 ms, so that each
// comes back early in the next period. With no pause at all, most reads would crowd into the moments
// when no write has come since the last one, and the slow ones would be too few to show.
func polling(*rand.Rand) time.Duration { return 10 * time.Millisecond }

// atRandom spreads the readers evenly over that period.
func atRandom(r *rand.Rand) time.Duration {
	return time.Duration(r.Int64N(int64(100 * time.Millisecond)))
}

// latencies has the callers make calls for three seconds. Caller c makes the calls numbered c, c+callers
// and so on. It returns the seconds that each call took, and those of the whole.
func (t *trial) latencies(between pause, call func(n int) error) (each []float64, wall float64, err error) {
	byCaller := make([][]float64, callers)
	c, err := t.measure("", func() error {
		end := time.Now().Add(t.long(3 * time.Second))
		return parallel(callers, func(caller int) error {
			random := rand.New(rand.NewPCG(uint64(t.Repetition), uint64(caller)))
			for n := caller; n == caller || time.Now().Before(end); n += callers {
				start := time.Now()
				if err := call(n); err != nil {
					return err
				}
				byCaller[caller] = append(byCaller[caller], time.Since(start).Seconds())
				time.Sleep(between(random))
			}
			return nil
		})
	})
	return slices.Concat(byCaller...), c.wall, err
}

// orRoundTrip returns call, or for the limit one linearizable read of a tiny key in its place.
func (t *trial) orRoundTrip(call func(int) error) (_ func(int) error, release func(), _ error) {
	if t.Contender != report.Limit {
		return call, func() {}, nil
	}
	etcd, err := connect(t.Etcd.URL)
	return func(int) error {
		_, err := etcd.Get(context.Background(), otherKey)
		return err
	}, func() { _ = etcd.Close() }, err
}

func gets(t *trial) error {
	stamps, err := t.stamps()
	if err != nil {
		return err
	}
	paths, err := t.objectPaths(sequence(len(stamps), len(stamps))...)
	if err != nil {
		return err
	}
	call, release, err := t.orRoundTrip(func(n int) error {
		i := n % len(paths)
		return t.read(paths[i], t.nativeFormat(), check.TallyOf(stamps[i]))
	})
	if err != nil {
		return err
	}
	defer release()
	each, wall, err := t.latencies(nonstop, call)
	return errors.Join(err, t.record(float64(len(each))/wall))
}

func updates(t *trial) error {
	// With a multiple of callers, no two of them share an object.
	indexes := sequence(min(t.Dataset.Objects, 2000)/callers*callers, t.Dataset.Objects)
	var bodies [][]byte
	if err := t.ask("Values", Writes{Dataset: t.Dataset, Indexes: indexes}, &bodies); err != nil {
		return err
	}
	paths, err := t.objectPaths(indexes...)
	if err != nil {
		return err
	}
	written := make([]check.Stamp, len(indexes))
	each, wall, err := t.latencies(nonstop, func(n int) error {
		i := n % len(indexes)
		written[i] = check.Stamp{Index: i, Written: time.Now().UnixNano()}
		written[i].Replace(bodies[i])
		request := t.request(context.Background(), paths[i], t.nativeFormat())
		request.Method, request.Body = http.MethodPut, io.NopCloser(bytes.NewReader(bodies[i]))
		request.Header.Set("Content-Type", t.nativeFormat())
		r, err := t.fetch(request)
		if err != nil {
			return err
		}
		return r.Tally.SameVersions(check.TallyOf(written[i]))
	})
	written = slices.DeleteFunc(written, func(s check.Stamp) bool { return s.Written == 0 })
	if err == nil {
		err = t.ask("Confirm", Updated{Dataset: t.Dataset, Stamps: written}, nil)
	}
	// The field manager has edited the objects. Later processes must find them as the driver has them.
	_, restoreErr := t.write(Writes{Indexes: indexes, Batched: true})
	return errors.Join(err, restoreErr, t.record(float64(len(each))/wall))
}

func firstList(format string) func(*trial) error { return first(warmth{format: format}) }

// first measures one request over all objects, on a cache that has served nothing.
func first(kind warmth) func(*trial) error {
	return func(t *trial) error {
		want, err := t.contents()
		if err != nil {
			return err
		}
		cpu, err := t.cpuOfReadAll(kind, 1, want)
		return errors.Join(err, t.record(cpu))
	}
}

func repeatedList(t *trial) error {
	cpu, err := t.cpuPerWarmRead("", warmth{format: jsonFormat})
	return errors.Join(err, t.record(cpu, t.addedHeap()))
}

func (t *trial) cpuPerWarmRead(label string, kind warmth) (float64, error) {
	want, err := t.warmUp(kind)
	if err != nil {
		return 0, err
	}
	return t.cpuPerCall(label, 500*time.Millisecond, func(int) error { return t.readAll(kind, 1, want) })
}

func labelList(t *trial) error {
	cpu, err := t.cpuPerLabelList(dataset.IDLabel, 1)
	return errors.Join(err, t.record(cpu))
}

// cpuPerLabelList goes round 20 values of a label, each of which selects the given number of objects.
func (t *trial) cpuPerLabelList(label string, matches int) (float64, error) {
	stamps, err := t.stamps()
	if err != nil {
		return 0, err
	}
	const values = 20
	list := func(n int) error {
		value := n % values * (len(stamps) / matches) / values
		target := fmt.Sprintf("%s?resourceVersion=0&labelSelector=%s%%3D%d", t.collectionPath(), label, value)
		return t.read(target, jsonFormat, check.TallyOf(stamps[value*matches:][:matches]...))
	}
	for n := 0; n < values && t.Contender != report.Uncached; n++ {
		if err := list(n); err != nil {
			return 0, err
		}
	}
	return t.cpuPerCall("label", 300*time.Millisecond, list)
}

func consistentLists(between pause) func(*trial) error {
	return func(t *trial) error { return t.recordConsistentLists(between) }
}

func (t *trial) recordConsistentLists(between pause) error {
	path := t.lonePath()
	var stamps []check.Stamp
	list := func(int) error { return t.read(path, jsonFormat, check.TallyOf(stamps...)) }
	// Each of these lists must show a write that was acknowledged just before it.
	for range 3 {
		if err := t.ask("Write", Writes{Dataset: t.Dataset, Indexes: []int{0}}, &stamps); err != nil {
			return err
		}
		if err := list(0); err != nil {
			return err
		}
	}
	call, release, err := t.orRoundTrip(list)
	if err != nil {
		return err
	}
	defer release()
	stopChurn := t.churn()
	each, _, err := t.latencies(between, call)
	if err := errors.Join(err, stopChurn()); err != nil {
		return err
	}
	return t.record(report.Percentile(each, 50), report.Percentile(each, 99))
}

// churn has the driver write another resource until stop.
func (t *trial) churn() (stop func() error) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() {
		var err error
		for err == nil && ctx.Err() == nil {
			err = t.ask("Churn", Churn{Duration: 100 * time.Millisecond, PerSecond: 200}, nil)
		}
		done <- err
	}()
	return func() error {
		cancel()
		return <-done
	}
}
