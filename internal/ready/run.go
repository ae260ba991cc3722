package ready

import (
	"crypto/sha256"
	"encoding/binary"
	"hash/maphash"
	"iter"
	"math"
	"slices"
)

const (
	// reach is how many neighbours on each side decide whether a run starts at an object. Runs are
	// about twice as long. Longer ones deflate better, and cost more to make again after a change.
	reach = 12
	// These bound the weight of a run or a pack, of what is decoded at once, and of a stage. Each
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
	// casual is set unless every unfiltered sequence that covers the objects has this very run.
	casual bool
}

// digest differs between two runs unless they have the same versions of the same objects.
func (r run) digest() [sha256.Size]byte {
	text := make([]byte, 0, 4096)
	for _, o := range r.objects {
		key := o.Key()
		text = binary.AppendVarint(append(binary.AppendUvarint(text, uint64(len(key))), key...), o.Revision())
	}
	return sha256.Sum256(text)
}

// Stage is a part of a sequence. It refers to no other part.
type Stage struct{ runs []run }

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

// Cut makes stages of objects in key order. filtered says that there may be others between them.
func Cut(objects []Object, filtered bool) []Stage {
	hashes := make([]uint64, len(objects))
	for i, o := range objects {
		hashes[i] = maphash.String(seed, o.Key())
	}
	var runs []run
	for from, to := range stretches(hashes) {
		casual := filtered || from == 0 || to == len(objects)
		for part, weight := range groups(objects[from:to], weigh, runWeight, math.MaxInt) {
			runs = append(runs, run{objects: slices.Clone(part), weight: weight, casual: casual})
		}
	}
	var stages []Stage
	for part := range groups(runs, func(r run) int { return r.weight }, stageWeight, math.MaxInt) {
		stages = append(stages, Stage{runs: slices.Clone(part)})
	}
	return stages
}

// stretches yields the bounds of consecutive parts of hashes. One starts at each hash that is the
// least within reach on both sides, so pages and namespaces agree on all but their first and last.
func stretches(hashes []uint64) iter.Seq2[int, int] {
	return func(yield func(from, to int) bool) {
		from := 0
		for i := reach; i < len(hashes)-reach; i++ {
			if slices.ContainsFunc(hashes[i-reach:i+reach+1], func(h uint64) bool { return h < hashes[i] }) {
				continue
			}
			if !yield(from, i) {
				return
			}
			from = i
		}
		yield(from, len(hashes))
	}
}

// groups yields consecutive parts of all, with their weights. Each is as long as the bounds allow, and not empty.
func groups[T any](all []T, weigh func(T) int, maxWeight, maxLen int) iter.Seq2[[]T, int] {
	return func(yield func([]T, int) bool) {
		for rest := all; len(rest) > 0; {
			n, weight := 1, weigh(rest[0])
			for ; n < min(len(rest), maxLen); n++ {
				next := weigh(rest[n])
				if weight+next > maxWeight {
					break
				}
				weight += next
			}
			if !yield(rest[:n], weight) {
				return
			}
			rest = rest[n:]
		}
	}
}
