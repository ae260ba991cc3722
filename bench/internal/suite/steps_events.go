package suite

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/crowsnest/crowsnest/bench/internal/check"
	"github.com/crowsnest/crowsnest/bench/internal/dataset"
	"github.com/crowsnest/crowsnest/bench/internal/report"
)

// paced returns n writes to the first objects, of which there are at most limit.
func (t *trial) paced(n, perSecond, limit int) Writes {
	return Writes{Indexes: sequence(t.many(n), min(limit, t.Dataset.Objects)), PerSecond: perSecond}
}

// Writes a second. At the steady rate stock keeps up on two cores, and a watcher wakes for each
// event; in a burst it finds several waiting.
const steady, burst = 40, 1000

func fanOut(perSecond int) func(*trial) error {
	return func(t *trial) error {
		cpu, err := t.cpuPerEvent(2000, perSecond)
		return errors.Join(err, t.record(cpu))
	}
}

func (t *trial) cpuPerEvent(watchers, perSecond int) (float64, error) {
	c := crowd{members: make([]member, t.many(watchers)), writes: t.paced(60, perSecond, t.Dataset.Objects)}
	spent, err := t.deliver(fmt.Sprint(watchers), c)
	return spent.cpu / float64(len(c.members)*len(c.writes.Indexes)), err
}

func selective(t *trial) error {
	cpu, err := t.cpuPerSelectedWrite(10_000)
	return errors.Join(err, t.record(cpu))
}

// cpuPerSelectedWrite has watcher i select object i, so that every write reaches one watcher.
func (t *trial) cpuPerSelectedWrite(watchers int) (float64, error) {
	c := crowd{members: make([]member, t.many(watchers))}
	c.writes = t.paced(60, steady, len(c.members))
	for i := range c.members {
		c.members[i] = member{selector: fmt.Sprintf("%s%%3D%d", dataset.IDLabel, i), matches: func(index int) bool { return index == i }}
	}
	spent, err := t.deliver(fmt.Sprint(watchers), c)
	return spent.cpu / float64(len(c.writes.Indexes)), err
}

// timed returns a watcher that appends to delays the seconds from each write until its event.
func timed(delays *[]float64, events int) member {
	*delays = make([]float64, 0, events)
	return member{onEvent: func(_ context.Context, s check.Stamp) {
		*delays = append(*delays, time.Since(time.Unix(0, s.Written)).Seconds())
	}}
}

// storm offers both caches the same load: watch-list clients arrive at a fixed rate, however long
// the earlier ones take. Those still running when the last event has been delivered are cut off.
func storm(t *trial) error {
	const clients, arrivalGap = 20, 100 * time.Millisecond
	all, err := t.warmUp(warmth{watch: true, format: jsonFormat})
	if err != nil {
		return err
	}
	c := crowd{members: make([]member, t.many(1000)), writes: t.paced(40, 20, t.Dataset.Objects)}
	delays := make([][]float64, len(c.members))
	for i := range c.members {
		c.members[i] = timed(&delays[i], len(c.writes.Indexes))
	}
	c.beside = func(ctx context.Context) error {
		return parallel(t.many(clients), func(i int) error {
			sleep(ctx, time.Duration(i)*t.long(arrivalGap))
			w := &watcher{initial: true}
			if err := w.run(ctx, t, watchListQuery, jsonFormat); err != nil || !w.synced {
				return err
			}
			return w.tally.SameObjects(all)
		})
	}
	if _, err := t.deliver("", c); err != nil {
		return err
	}
	return t.record(report.Percentile(slices.Concat(delays...), 99))
}

// slowWatchers makes 1,000 writes a second, first for a healthy watcher alone, and then also for one
// that pauses for five seconds and must still get everything, and one that never reads.
func slowWatchers(t *trial) error {
	var alone, beside []float64
	writes := t.paced(5500, 1000, t.Dataset.Objects)
	if _, err := t.deliver("alone", crowd{members: []member{timed(&alone, len(writes.Indexes))}, writes: writes}); err != nil {
		return err
	}
	hasPaused := false
	paused := member{onEvent: func(ctx context.Context, _ check.Stamp) {
		if !hasPaused {
			hasPaused = true
			sleep(ctx, t.long(5*time.Second))
		}
	}}
	members := []member{timed(&beside, len(writes.Indexes)), paused, {stuck: true}}
	if _, err := t.deliver("beside", crowd{members: members, writes: writes}); err != nil {
		return err
	}
	return t.recordQuotient(0, report.Seconds, report.Percentile(beside, 99), report.Percentile(alone, 99))
}

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}
