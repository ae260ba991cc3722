package suite

import (
	"errors"
	"fmt"

	"github.com/crowsnest/crowsnest/bench/internal/dataset"
)

// paced returns n writes to the first objects, of which there are at most limit.
func (t *trial) paced(n, perSecond, limit int) Writes {
	return Writes{Indexes: sequence(t.many(n), min(limit, t.Dataset.Objects)), PerSecond: perSecond}
}

// steady is a number of writes a second at which stock keeps up on two cores, and a watcher wakes for each event.
const steady = 40

func fanOut(t *trial) error {
	c := crowd{members: make([]member, t.many(2000)), writes: t.paced(60, steady, t.Dataset.Objects)}
	spent, err := t.deliver(c)
	return errors.Join(err, t.record(spent.cpu/float64(len(c.members)*len(c.writes.Indexes))))
}

// selective has watcher i select object i, so that every write reaches one watcher.
func selective(t *trial) error {
	c := crowd{members: make([]member, t.many(10_000))}
	c.writes = t.paced(60, steady, len(c.members))
	for i := range c.members {
		c.members[i] = member{selector: fmt.Sprintf("%s%%3D%d", dataset.IDLabel, i), matches: func(index int) bool { return index == i }}
	}
	spent, err := t.deliver(c)
	return errors.Join(err, t.record(spent.cpu/float64(len(c.writes.Indexes))))
}
