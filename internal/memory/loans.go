package memory

import (
	"slices"
	"sync"
)

const (
	// FreeLoan is what any request may hold without drawing on the bound, so that small lists never wait.
	FreeLoan = 4 << 20
	// loanShare is the part of a budget's limit that the bound on loans is. It comes on top of the budget.
	loanShare = 4
)

// Loans bounds the bytes that requests hold for themselves. Those that fit run together. Beside them
// one at a time runs whatever its size, in the order of asking. That one never waits, so all get
// their turn although they ask bit by bit.
type Loans struct {
	mu        sync.Mutex // guards the fields below, and those of each Loan
	room      int64
	unbounded *Loan
	waiting   []*wish
}

type wish struct {
	loan    *Loan
	bytes   int64
	granted chan struct{}
}

// Loan is what one request holds. It is safe for concurrent use.
type Loan struct {
	loans *Loans
	// drawn is the part of held that is taken from the room.
	held, drawn int64
	ended       bool
}

// Open returns a loan of nothing.
func (l *Loans) Open() *Loan { return &Loan{loans: l} }

// Grow asks for that much more, and returns nothing if the request may hold it at once. Otherwise granted
// is closed when it may, and the caller must call done when it stops waiting.
func (loan *Loan) Grow(bytes int64) (granted <-chan struct{}, done func()) {
	l := loan.loans
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.grant(loan, bytes) {
		return nil, nil
	}
	w := &wish{loan: loan, bytes: bytes, granted: make(chan struct{})}
	l.waiting = append(l.waiting, w)
	return w.granted, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.waiting = slices.DeleteFunc(l.waiting, func(other *wish) bool { return other == w })
	}
}

// grant needs mu.
func (l *Loans) grant(loan *Loan, bytes int64) bool {
	switch more := loan.held + bytes - FreeLoan - loan.drawn; {
	case loan.ended, more <= 0, l.unbounded == loan:
	case more <= l.room:
		l.room, loan.drawn = l.room-more, loan.drawn+more
	case l.unbounded == nil:
		l.room, loan.drawn, l.unbounded = l.room+loan.drawn, 0, loan
	default:
		return false
	}
	loan.held += bytes
	return true
}

// End gives all back. It may be called again.
func (loan *Loan) End() {
	l := loan.loans
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.room, loan.drawn, loan.ended = l.room+loan.drawn, 0, true; l.unbounded == loan {
		l.unbounded = nil
	}
	l.wake()
}

// wake needs mu.
func (l *Loans) wake() {
	waiting := l.waiting
	l.waiting = nil
	for _, w := range waiting {
		if l.grant(w.loan, w.bytes) {
			close(w.granted)
		} else {
			l.waiting = append(l.waiting, w)
		}
	}
}
