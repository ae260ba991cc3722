package suite

import (
	"errors"
	"runtime"
	"time"

	"github.com/crowsnest/crowsnest/bench/internal/report"
)

func afterFill(t *trial) error {
	heap := t.addedHeap()
	gc, err := t.cpuPerCall("gc", 300*time.Millisecond, func(int) error {
		runtime.GC()
		return nil
	})
	return errors.Join(err,
		t.record(t.fill.wall, heap, gc),
		t.recordQuotient(3, report.Bytes, heap, float64(t.storedBytes)))
}

func afterBackendFill(t *trial) error { return t.record(t.fill.wall, t.addedHeap()) }

func ingest(t *trial) error {
	if err := t.ask("PrepareStatusUpdate", t.Dataset, nil); err != nil {
		return err
	}
	cpu, err := t.cpuPerIngestedWrite(t.Dataset.Objects)
	if err != nil {
		return err
	}
	return t.record(cpu, t.addedHeap())
}

// cpuPerIngestedWrite rewrites the first n objects, each in a revision of its own.
func (t *trial) cpuPerIngestedWrite(n int) (float64, error) {
	c, err := t.measure("ingest", func() error {
		_, err := t.write(Writes{Indexes: sequence(n, n)})
		return err
	})
	return c.cpu / float64(n), err
}

func rewriteFiveTimes(t *trial) error {
	_, err := t.measure("", func() (err error) {
		for i := 0; i < 5 && err == nil; i++ {
			_, err = t.write(Writes{Indexes: sequence(t.Dataset.Objects, t.Dataset.Objects), Batched: true})
		}
		return err
	})
	if err != nil {
		return err
	}
	return t.recordQuotient(0, report.Bytes, t.addedHeap(), float64(t.storedBytes))
}
