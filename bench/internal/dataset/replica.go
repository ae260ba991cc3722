package dataset

import (
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/crowsnest/crowsnest/bench/internal/check"
)

// A replica is one object of a dataset: a copy of a sample, within a workload.
//
// The samples take turns, so a dataset keeps their proportions. The copies of one sample are split
// into workloads, as if the same chart had been installed many times at different sizes.
type replica struct {
	dataset  Dataset
	index    int
	template *template
	workload uint64
	stamp    check.Stamp
	updates  int
}

// workloads splits each run of 25 copies of a sample. All that are marked 0 form one large workload,
// which grows with the dataset. The others form six small ones in each run.
var workloads = [25]int{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 4, 5, 6}

func (c *Corpus) replica(d Dataset, i int) replica {
	t, copies := &c.templates[i%len(c.templates)], i/len(c.templates)
	workload := workloads[copies%len(workloads)]
	if workload != 0 {
		workload += copies / len(workloads) * len(workloads)
	}
	return replica{dataset: d, index: i, template: t, workload: t.owner + uint64(workload)}
}

// own draws values that are the replica's alone, and shared those of its whole workload.
func (r replica) own(topic string) random    { return newRandom(topic, uint64(r.index)) }
func (r replica) shared(topic string) random { return newRandom(topic, r.workload) }

func (r replica) workloadHash() string { return r.shared("hash").word(9) }
func (r replica) workloadName() string { return r.template.stem + "-" + r.workloadHash() }

// age shifts all of the replica's times.
func (r replica) age() time.Duration { return time.Duration(r.own("age").IntN(30*86400)) * time.Second }

func (r replica) name() types.NamespacedName {
	name := types.NamespacedName{Namespace: LoneNamespace}
	if r.index != 0 {
		name.Namespace = "team-" + newRandom("namespace", r.shared("team").Uint64N(namespaces)).word(6)
	}
	// The factor is prime to 27, so the suffixes look random and the first 27⁵ are distinct.
	var suffix [5]byte
	for i, n := 0, uint64(r.index+1)*7_654_321; i < len(suffix); i, n = i+1, n/uint64(len(consonants)) {
		suffix[i] = consonants[n%uint64(len(consonants))]
	}
	name.Name = r.workloadName() + "-" + string(suffix[:])
	return name
}

func (r replica) render() []byte {
	var out []byte
	for _, part := range r.template.parts {
		out = append(out, part(r)...)
	}
	return out
}
