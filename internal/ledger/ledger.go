// Package ledger keeps the memory that caches hold beside their live objects within one limit.
//
// Each holder of such memory has an [Account]. Most can give way: history can be shortened, and
// forms and indexes made again. When the accounts together pass the limit, the largest are cut
// down to one level, at which all fit. So a holder loses nothing while another has more.
//
// The rest are firm: values on their way in from etcd, which cannot be dropped. Those ask before
// they grow.
//
// The ledger has no goroutine. Whoever has added to an account calls Settle, at a point where it
// holds no lock and nobody's events wait for it, and so pays for the room that it took.
package ledger

import (
	"slices"
	"sync"
	"sync/atomic"
)

const (
	// Settling frees 1/slack of the limit more than it must, so that it is not needed for each addition.
	slack = 32
	// Firm accounts may grow while they hold less than 1/firmShare of the limit together.
	firmShare = 4
)

// Ledger is safe for concurrent use, and needs no closing.
type Ledger struct {
	limit      int64
	used, firm atomic.Int64

	mu       sync.Mutex // guards yielding
	yielding []*Account
}

// New returns a ledger of limit bytes.
func New(limit int64) *Ledger { return &Ledger{limit: limit} }

// Limit is as given to New.
func (l *Ledger) Limit() int64 { return l.limit }

// Used is the sum of the accounts.
func (l *Ledger) Used() int64 { return l.used.Load() }

// Account is the bytes of one holder.
type Account struct {
	ledger  *Ledger
	bytes   atomic.Int64
	giveWay func(target int64)
}

// Open returns the account of a holder that can give way. giveWay frees memory until the account is
// at most target, as far as it can. It is called from any goroutine, and from several at once.
func (l *Ledger) Open(giveWay func(target int64)) *Account {
	a := &Account{ledger: l, giveWay: giveWay}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.yielding = append(l.yielding, a)
	return a
}

// OpenFirm returns the account of a holder that cannot. It needs no closing.
func (l *Ledger) OpenFirm() *Account { return &Account{ledger: l} }

// Close is for a holder that is going. It must still take away what it has added.
func (a *Account) Close() {
	l := a.ledger
	l.mu.Lock()
	defer l.mu.Unlock()
	l.yielding = slices.DeleteFunc(l.yielding, func(other *Account) bool { return other == a })
}

// Ledger returns the ledger that the account is in.
func (a *Account) Ledger() *Ledger { return a.ledger }

// Bytes is the account's balance.
func (a *Account) Bytes() int64 { return a.bytes.Load() }

// Add changes the balance. It takes no lock.
func (a *Account) Add(bytes int64) {
	a.bytes.Add(bytes)
	a.post(bytes)
}

// Set is Add for a holder that knows its size rather than the change.
func (a *Account) Set(bytes int64) { a.post(bytes - a.bytes.Swap(bytes)) }

func (a *Account) post(bytes int64) {
	a.ledger.used.Add(bytes)
	if a.giveWay == nil {
		a.ledger.firm.Add(bytes)
	}
}

// MayGrow reports whether the account could take that much more, and keep it.
func (a *Account) MayGrow(bytes int64) bool {
	l := a.ledger
	if a.giveWay == nil {
		return l.firm.Load()+bytes <= l.limit/firmShare
	}
	if l.used.Load()+bytes <= l.limit-l.limit/slack {
		return true
	}
	accounts, sizes := l.holders()
	wanted := a.Bytes() + bytes
	if i := slices.Index(accounts, a); i >= 0 {
		sizes = slices.Delete(sizes, i, i+1)
	}
	return wanted <= level(append(sizes, wanted), l.room())
}

// Settle makes the largest holders give way if the limit is passed.
func (l *Ledger) Settle() {
	if l.used.Load() <= l.limit {
		return
	}
	accounts, sizes := l.holders()
	target := level(sizes, l.room())
	for _, a := range accounts {
		if a.Bytes() > target {
			a.giveWay(target)
		}
	}
}

// holders returns the yielding accounts that hold anything, and how much.
func (l *Ledger) holders() (accounts []*Account, sizes []int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, a := range l.yielding {
		if size := a.Bytes(); size > 0 {
			accounts, sizes = append(accounts, a), append(sizes, size)
		}
	}
	return accounts, sizes
}

// room is what the yielding accounts may hold together. One revision that is larger than the limit
// is gone again in a moment, and must not cost every cache its history.
func (l *Ledger) room() int64 { return max(l.limit-l.limit/slack-l.firm.Load(), l.limit/4) }

// level returns the highest size at which the holders fit the room, if all that are larger are cut to it.
func level(sizes []int64, room int64) int64 {
	sizes = slices.Sorted(slices.Values(sizes))
	for i, size := range sizes {
		if share := room / int64(len(sizes)-i); size > share || i == len(sizes)-1 {
			return share
		}
		room -= size
	}
	return room
}
