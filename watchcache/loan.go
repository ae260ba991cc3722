package watchcache

import (
	"iter"
	goruntime "runtime"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/internal/parallel"
)

// decodesPerWorker is the least work that is worth another goroutine.
const decodesPerWorker = 32

// Loan is the decoded objects of one list. Until it is returned, other lists get the same
// objects even if the budget has no room for them, so concurrent lists hold one copy at most.
type Loan struct {
	forms []*form
	keep  bool
}

// Borrow returns the entries' decoded objects, making the missing ones on all cores.
func (c *Cache) Borrow(entries []*Entry) Loan { return c.borrow(entries, true) }

// BorrowBriefly is Borrow, except that the objects it makes are dropped when their last loan ends.
func (c *Cache) BorrowBriefly(entries []*Entry) Loan { return c.borrow(entries, false) }

func (c *Cache) borrow(entries []*Entry, keep bool) Loan {
	loan := Loan{forms: make([]*form, len(entries)), keep: keep}
	var missing []*form
	for i, e := range entries {
		f := e.claim(decodedForm)
		if f == nil {
			f = &form{lease: lease{origin: e.origin}, entry: e}
		}
		f.borrowers.Add(1)
		if !f.reused.Load() {
			missing = append(missing, f)
		}
		loan.forms[i] = f
	}
	workers := min(goruntime.GOMAXPROCS(0), len(missing)/decodesPerWorker)
	parallel.For(len(missing), workers, func(i int) { missing[i].decode(keep) })
	c.origin.metrics.DecodedMisses.Add(float64(len(missing)))
	c.origin.metrics.DecodedHits.Add(float64(len(entries) - len(missing)))
	return loan
}

// Objects yields the objects in order. They are shared, and must not be modified.
func (l Loan) Objects() iter.Seq[runtime.Object] {
	return func(yield func(runtime.Object) bool) {
		for _, f := range l.forms {
			// Another list may have claimed the form, and not got to it yet.
			f.decode(l.keep)
			if !yield(f.object) {
				return
			}
		}
	}
}

// Return ends the loan. Call it once. The objects stay valid.
func (l Loan) Return() {
	for _, f := range l.forms {
		if f.borrowers.Add(-1) == 0 && f.evicted.Load() {
			f.unlist()
		}
	}
}
