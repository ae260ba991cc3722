package entry

import (
	goruntime "runtime"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/internal/memory"
	"github.com/crowsnest/crowsnest/internal/worker"
)

const (
	// unpacksPerWorker is the least work that is worth another goroutine.
	unpacksPerWorker = 32
	// loanStep is how many objects are borrowed or returned under one hold of the lock.
	loanStep = 256
)

// Lender lends decoded objects to lists. An object exists for as long as any list has it on loan, so
// concurrent lists hold one copy at most, and none is kept afterwards.
type Lender struct {
	account      *memory.Account
	hits, misses interface{ Add(float64) }

	mu     sync.Mutex // guards onLoan, and the borrowers of each
	onLoan map[*Entry]*decoded
}

type decoded struct {
	entry     *Entry
	borrowers int
	once      sync.Once
	object    runtime.Object
	size      int
}

// NewLender returns a lender that counts the objects that were on loan already, and those that were not.
func NewLender(tracker *memory.Tracker, hits, misses interface{ Add(float64) }) *Lender {
	return &Lender{account: tracker.Open(memory.Decoded, nil), hits: hits, misses: misses}
}

// Borrow returns the entries' objects, which must not be modified, and the function that ends the
// loan. Call that once. The objects stay valid.
func (l *Lender) Borrow(entries []*Entry) (objects []runtime.Object, giveBack func()) {
	loan, missing := make([]*decoded, 0, len(entries)), 0
	for some := range slices.Chunk(entries, loanStep) {
		l.mu.Lock()
		if l.onLoan == nil {
			l.onLoan = make(map[*Entry]*decoded, len(some))
		}
		for _, e := range some {
			d := l.onLoan[e]
			if d == nil {
				d = &decoded{entry: e}
				l.onLoan[e], missing = d, missing+1
			}
			d.borrowers++
			loan = append(loan, d)
		}
		l.mu.Unlock()
	}
	l.misses.Add(float64(missing))
	l.hits.Add(float64(len(entries) - missing))

	objects = make([]runtime.Object, len(loan))
	worker.For(len(loan), min(goruntime.GOMAXPROCS(0), missing/unpacksPerWorker), func(i int) {
		d := loan[i]
		d.once.Do(func() {
			d.object, d.size = d.entry.packed.View(d.entry.identity())
			l.account.Add(int64(d.size))
		})
		objects[i] = d.object
	})
	return objects, func() { l.giveBack(loan) }
}

func (l *Lender) giveBack(loan []*decoded) {
	for some := range slices.Chunk(loan, loanStep) {
		l.mu.Lock()
		for _, d := range some {
			if d.borrowers--; d.borrowers == 0 {
				delete(l.onLoan, d.entry)
				l.account.Add(-int64(d.size))
			}
		}
		if len(l.onLoan) == 0 {
			l.onLoan = nil // A map does not shrink.
		}
		l.mu.Unlock()
	}
}
