package memory

import (
	"slices"
	"sync/atomic"

	"github.com/crowsnest/crowsnest/internal/worker"
)

// Kind says what memory is used for.
type Kind int

// Entries and Decoded are counted, but lie outside the budget.
const (
	Entries   Kind = iota // the live objects, packed
	Decoded               // objects on loan to the lists under way
	History               // events, and the versions that they replaced
	Frames                // single events as they go on the wire
	Shared                // the compressed bytes of lists and initial events
	Indexes               // those that selectors caused
	Snapshots             // what paged lists and slow watches hold beyond history
	Incoming              // values that were read from storage, and not applied yet
	kinds
)

// String is the kind's name in metrics and in the status view.
func (k Kind) String() string {
	return [kinds]string{"entries", "decoded", "history", "frames", "shared", "indexes", "snapshots", "incoming"}[k]
}

// Usage is bytes by Kind.
type Usage [kinds]int64

// Add adds each kind of another usage.
func (u *Usage) Add(other Usage) {
	for kind, bytes := range other {
		u[kind] += bytes
	}
}

// Tracker is the accounts of one cache.
type Tracker struct {
	*Budget
	changed  worker.Signal
	accounts []*Account
}

// Track returns a tracker without accounts. It sends changed, which may be nil, when a balance does.
func (b *Budget) Track(changed worker.Signal) *Tracker { return &Tracker{Budget: b, changed: changed} }

// Open returns a new account, and is for before the tracker is shared. evict frees memory until the
// account is at most target, as far as it can. It is called from any goroutine, and from several at
// once. It is nil for Entries, Decoded and Incoming.
func (t *Tracker) Open(kind Kind, evict func(target int64)) *Account {
	a := &Account{budget: t.Budget, changed: t.changed, kind: kind, evict: evict}
	if t.accounts = append(t.accounts, a); evict != nil {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.evictable = append(t.evictable, a)
	}
	return a
}

// Usage returns the balances.
func (t *Tracker) Usage() (u Usage) {
	for _, a := range t.accounts {
		u[a.kind] += a.Bytes()
	}
	return u
}

// Close ends eviction. The holders must still take away what they have added.
func (t *Tracker) Close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.evictable = slices.DeleteFunc(t.evictable, func(a *Account) bool { return slices.Contains(t.accounts, a) })
}

// Account is the bytes of one holder. Its methods take no lock of a cache, so any may be held.
type Account struct {
	budget  *Budget
	changed worker.Signal
	kind    Kind
	bytes   atomic.Int64
	evict   func(target int64)
}

// Budget returns the budget that the account is in.
func (a *Account) Budget() *Budget { return a.budget }

// Bytes is the balance.
func (a *Account) Bytes() int64 { return a.bytes.Load() }

// Add changes the balance.
func (a *Account) Add(bytes int64) {
	if bytes == 0 {
		return
	}
	a.bytes.Add(bytes)
	a.changed.Send()
	if a.kind != Entries && a.kind != Decoded {
		a.budget.used.Add(bytes)
	}
	if a.kind == Incoming {
		a.budget.incoming.Add(bytes)
	}
}

// Set is Add for a holder that knows its size rather than the change, and makes one call at a time.
func (a *Account) Set(bytes int64) { a.Add(bytes - a.Bytes()) }

// MayGrow reports whether the account could take that much more, and keep it.
func (a *Account) MayGrow(bytes int64) bool {
	b := a.budget
	if a.kind == Incoming {
		return b.incoming.Load()+bytes <= b.limit/incomingShare
	}
	if b.Used()+bytes <= b.limit-b.limit/slack {
		return true
	}
	accounts, sizes := b.holders()
	wanted := a.Bytes() + bytes
	if i := slices.Index(accounts, a); i >= 0 {
		sizes = slices.Delete(sizes, i, i+1)
	}
	return wanted <= level(append(sizes, wanted), b.room())
}
