package memory

import (
	"math"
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
// one at a time runs whatever its size. That one never waits, so all get their turn although they ask
// bit by bit. Users take the turn in rotation, and one user's requests in the order of asking.
type Loans struct {
	mu        sync.Mutex // guards the fields below, and those of each Loan
	room      int64
	unbounded *Loan
	waiting   []*waiter
}

type waiter struct {
	loan    *Loan
	bytes   int64
	granted chan struct{}
}

// Loan is what one request holds. It is safe for concurrent use.
type Loan struct {
	loans *Loans
	user  string
	// drawn is the part of held that is taken from the room.
	held, drawn int64
	ended       bool
}

// Open returns a loan of nothing.
func (l *Loans) Open(user string) *Loan { return &Loan{loans: l, user: user} }

// Grow asks for that much more, and returns nothing if the request may hold it at once. Otherwise granted
// is closed when it may, and the caller must call done when it stops waiting.
func (loan *Loan) Grow(bytes int64) (granted <-chan struct{}, done func()) {
	l := loan.loans
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.grant(loan, bytes) {
		return nil, nil
	}
	w := &waiter{loan: loan, bytes: bytes, granted: make(chan struct{})}
	l.waiting = append(l.waiting, w)
	return w.granted, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.waiting = slices.DeleteFunc(l.waiting, func(other *waiter) bool { return other == w })
	}
}

// TryGrow is Grow for a caller that does not wait.
func (loan *Loan) TryGrow(bytes int64) bool {
	loan.loans.mu.Lock()
	defer loan.loans.mu.Unlock()
	return loan.loans.grant(loan, bytes)
}

// Shrink gives back some of what the loan has grown by, but not the turn.
func (loan *Loan) Shrink(bytes int64) {
	l := loan.loans
	l.mu.Lock()
	defer l.mu.Unlock()
	back := min(bytes, loan.drawn)
	loan.held, loan.drawn, l.room = loan.held-bytes, loan.drawn-back, l.room+back
	l.wake()
}

// Bounded reports whether the loan has any of the room, or the turn.
func (loan *Loan) Bounded() bool {
	loan.loans.mu.Lock()
	defer loan.loans.mu.Unlock()
	return loan.drawn > 0 || loan.loans.unbounded == loan
}

// InDemand reports whether any request is waiting.
func (loan *Loan) InDemand() bool {
	loan.loans.mu.Lock()
	defer loan.loans.mu.Unlock()
	return len(loan.loans.waiting) > 0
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
	loan.held = min(loan.held+bytes, math.MaxInt64/2)
	return true
}

// End gives all back. It may be called again.
func (loan *Loan) End() {
	l := loan.loans
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.room, loan.drawn, loan.ended = l.room+loan.drawn, 0, true; l.unbounded == loan {
		others := slices.DeleteFunc(slices.Clone(l.waiting), func(w *waiter) bool { return w.loan.user == loan.user })
		own := slices.DeleteFunc(l.waiting, func(w *waiter) bool { return w.loan.user != loan.user })
		l.unbounded, l.waiting = nil, append(others, own...)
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
