package bookmark

import "time"

// delaySamples is how many revisions a Delay remembers. It can be late by that fraction of its length.
const delaySamples = 16

// Delay tells which revision a cache had reached some time ago. It is not safe for concurrent use.
type Delay struct {
	length  time.Duration
	pending []sample // oldest first
	passed  int64
}

type sample struct {
	at       time.Time
	revision int64
}

// NewDelay returns a delay that has seen no revision. With a length of 0 it holds none back.
func NewDelay(length time.Duration) *Delay { return &Delay{length: length} }

// Revision notes the current revision, and returns the latest that is at least the delay old, or 0.
func (d *Delay) Revision(now time.Time, current int64) int64 {
	if n := len(d.pending); n == 0 || now.Sub(d.pending[n-1].at) >= d.length/delaySamples {
		d.pending = append(d.pending, sample{now, current})
	}
	for len(d.pending) > 0 && now.Sub(d.pending[0].at) >= d.length {
		d.passed, d.pending = d.pending[0].revision, d.pending[1:]
	}
	return d.passed
}
