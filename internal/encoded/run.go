package encoded

import (
	"crypto/sha256"
	"encoding/binary"
	"hash/maphash"
	"iter"
	"math"
	"slices"
)

const (
	// runWindow is how many neighbours on each side decide whether a run starts at an object. Runs are
	// about twice as long. Longer ones deflate better, and cost more to make again after a change.
	runWindow = 12
	// These bound the weight of a run or a chunk, of what is decoded at once, and of a stage. Each
	// holds at least one object, however heavy.
	runWeight   = 2 << 20
	batchWeight = 2 << 20
	stageWeight = 8 << 20
	// minWeight stands for what a small object costs beside its bytes.
	minWeight = 1 << 10
)

// seed is secret, so that no choice of names can make runs long or short.
var seed = maphash.MakeSeed()

func weigh(o Object) int { return max(o.Weight(), minWeight) }

// run is the objects of one block.
type run struct {
	objects []Object
	weight  int
	// digest differs between two runs unless they have the same versions of the same objects.
	digest [sha256.Size]byte
	// partial is set unless every unfiltered sequence that covers the objects has this very run.
	partial bool
}

func digestOf(objects []Object) [sha256.Size]byte {
	text := make([]byte, 0, 4096)
	for _, o := range objects {
		key := o.Key()
		text = binary.AppendVarint(append(binary.AppendUvarint(text, uint64(len(key))), key...), o.Revision())
	}
	return sha256.Sum256(text)
}

// Stage is a part of a sequence. It refers to no other part.
type Stage struct {
	store *Store
	runs  []run
}

// Len is the number of objects.
func (s Stage) Len() (n int) {
	for _, r := range s.runs {
		n += len(r.objects)
	}
	return n
}

// Objects yields the objects in order.
func (s Stage) Objects() iter.Seq[Object] {
	return func(yield func(Object) bool) {
		for _, r := range s.runs {
			for _, o := range r.objects {
				if !yield(o) {
					return
				}
			}
		}
	}
}

// Stages yields consecutive stages of objects that come in key order. filtered says that there may
// be others between them.
func (s *Store) Stages(objects iter.Seq[Object], filtered bool) iter.Seq[Stage] {
	return func(yield func(Stage) bool) {
		for some := range split(runs(objects, filtered), func(r run) int { return r.weight }, stageWeight, math.MaxInt) {
			if !yield(Stage{store: s, runs: some}) {
				return
			}
		}
	}
}

// Batches yields consecutive objects of up to a weight, or single ones that are heavier.
func Batches(objects iter.Seq[Object], maxWeight int) iter.Seq2[[]Object, int] {
	return split(objects, weigh, maxWeight, math.MaxInt)
}

// runs starts one at each object whose hash is the least within runWindow on both sides, so pages and
// namespaces agree on all but their first and last. A stretch that is too heavy makes several.
func runs(objects iter.Seq[Object], filtered bool) iter.Seq[run] {
	return func(yield func(run) bool) {
		emit := func(stretch []Object, partial bool) bool {
			for piece, weight := range splitEvenly(stretch, weigh, math.MaxInt) {
				if !yield(run{objects: piece, weight: weight, digest: digestOf(piece), partial: partial}) {
					return false
				}
			}
			return true
		}
		var (
			pending []Object
			hashes  [2*runWindow + 1]uint64 // of the latest objects, as a ring
		)
		seen, first := 0, true
		for o := range objects {
			pending, hashes[seen%len(hashes)] = append(pending, o), maphash.String(seed, o.Key())
			if seen++; seen < len(hashes) || hashes[(seen-1-runWindow)%len(hashes)] != slices.Min(hashes[:]) {
				continue
			}
			end := len(pending) - 1 - runWindow
			if !emit(pending[:end], filtered || first) {
				return
			}
			pending, first = slices.Delete(pending, 0, end), false
		}
		emit(pending, true)
	}
}

// splitEvenly is split for a slice, except that a short last piece takes over from the one before, as far
// as runWeight allows: one or two large objects by themselves would not shrink enough to be kept.
func splitEvenly[T any](all []T, weigh func(T) int, maxLen int) iter.Seq2[[]T, int] {
	return func(yield func([]T, int) bool) {
		left := len(all)
		for piece, weight := range split(slices.Values(all), weigh, runWeight, maxLen) {
			if left -= len(piece); left == 0 || left >= len(piece) {
				if !yield(piece, weight) {
					return
				}
				continue
			}
			spare := runWeight
			for _, next := range all[len(all)-left:] {
				spare -= weigh(next)
			}
			for last := len(piece) - 1; last > left && weigh(piece[last]) <= spare; last-- {
				moved := weigh(piece[last])
				piece, weight, spare, left = piece[:last], weight-moved, spare-moved, left+1
			}
			if yield(piece, weight) {
				split(slices.Values(all[len(all)-left:]), weigh, runWeight, maxLen)(yield)
			}
			return
		}
	}
}

// split yields consecutive parts of all, with their weights. Each is as long as the bounds allow, and not empty.
func split[T any](all iter.Seq[T], weigh func(T) int, maxWeight, maxLen int) iter.Seq2[[]T, int] {
	return func(yield func([]T, int) bool) {
		var piece []T
		total := 0
		for next := range all {
			weight := weigh(next)
			if len(piece) == maxLen || len(piece) > 0 && total+weight > maxWeight {
				if !yield(piece, total) {
					return
				}
				piece, total = nil, 0
			}
			if piece == nil {
				piece = make([]T, 0, chunkLen)
			}
			piece, total = append(piece, next), total+weight
		}
		if len(piece) > 0 {
			yield(piece, total)
		}
	}
}
