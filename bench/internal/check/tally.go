package check

import (
	"errors"
	"fmt"
)

// A Tally is a digest of a sequence of stamps. The zero value is that of the empty sequence.
type Tally struct {
	Count int
	// Objects, Versions and Order are hashes, exported so that they can pass between processes.
	Objects, Versions, Order uint64
}

// TallyOf returns the digest of stamps.
func TallyOf(stamps ...Stamp) (t Tally) {
	for _, s := range stamps {
		t.Add(s)
	}
	return t
}

// Add appends a stamp to the sequence.
func (t *Tally) Add(s Stamp) {
	object := mix(uint64(s.Index) + 1)
	version := mix(object ^ uint64(s.Written))
	t.Count++
	t.Objects += object
	t.Versions += version
	t.Order = mix(t.Order) + version
}

// Merge adds the stamps of other, in no particular order.
func (t *Tally) Merge(other Tally) {
	t.Count += other.Count
	t.Objects += other.Objects
	t.Versions += other.Versions
}

// SameObjects fails unless t holds the objects of want, in any version and order.
func (t Tally) SameObjects(want Tally) error {
	if t.Count != want.Count {
		return fmt.Errorf("%d objects were delivered, want %d", t.Count, want.Count)
	}
	if t.Objects != want.Objects {
		return errors.New("the wrong objects were delivered")
	}
	return nil
}

// SameVersions fails unless t holds the stamps of want, in any order.
func (t Tally) SameVersions(want Tally) error {
	if err := t.SameObjects(want); err != nil {
		return err
	}
	if t.Versions != want.Versions {
		return errors.New("the wrong version of an object was delivered")
	}
	return nil
}

// SameOrder fails unless t holds the stamps of want, in the same order.
func (t Tally) SameOrder(want Tally) error {
	if err := t.SameVersions(want); err != nil {
		return err
	}
	if t.Order != want.Order {
		return errors.New("events were delivered out of order")
	}
	return nil
}

// mix spreads bits, so that two mistakes do not cancel in a sum.
func mix(x uint64) uint64 {
	x *= 0x9e3779b97f4a7c15
	x ^= x >> 32
	x *= 0x9e3779b97f4a7c15
	return x ^ x>>29
}
