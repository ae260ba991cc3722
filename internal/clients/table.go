package clients

import (
	"cmp"
	"hash/maphash"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
)

const (
	shards        = 32
	usersPerShard = 16
	usesPerUser   = 32
	// rejoinBytes is how much a request that has lost its place sends before it takes one again.
	// Without that wait, a server with more watching users than places would move one for each event.
	rejoinBytes = 64 << 10
)

// Table holds the counts of the heaviest clients. It runs no goroutine, and needs no closing.
type Table struct {
	clock  clock
	seed   maphash.Seed
	shards [shards]shard
}

type shard struct {
	mu   sync.Mutex // guards root, all below it, and the fields of each visit to the shard
	root node
}

// NewTable returns an empty table.
func NewTable() *Table { return &Table{clock: clock{time.Now()}, seed: maphash.MakeSeed()} }

type clock struct{ start time.Time }

// minute counts from 1, so that 0 can mean never.
func (c clock) minute() int64 { return 1 + int64(time.Since(c.start)/time.Minute) }

// visit is one request.
type visit struct {
	clock           clock
	shard           *shard
	userKey, useKey key
	// watches is 1 for a watch.
	watches int64

	user, use *node
	// unplaced is the bytes sent since user or use was dropped.
	unplaced int64
}

// begin counts the start of a request, which is a list, a watch or both.
func (t *Table) begin(user string, use key, start Counts) *visit {
	v := new(visit)
	t.start(v, user, use, start)
	return v
}

// write counts a write. Nothing is added to it later, so its visit stays on the stack.
func (t *Table) write(user string, use key) { t.start(new(visit), user, use, Counts{Writes: 1}) }

func (t *Table) start(v *visit, user string, use key, start Counts) {
	user = cut(user)
	*v = visit{
		clock:   t.clock,
		shard:   &t.shards[maphash.String(t.seed, user)%shards],
		userKey: key{name: user},
		useKey:  key{cut(use.name), cut(use.group), cut(use.resource)},
		watches: start.Watches,
	}
	minute := v.clock.minute()
	v.shard.mu.Lock()
	defer v.shard.mu.Unlock()
	v.place(minute)
	v.add(minute, start)
}

// count adds to a request under way.
func (v *visit) count(c Counts) {
	minute := v.clock.minute()
	v.shard.mu.Lock()
	defer v.shard.mu.Unlock()
	if v.user.dropped || v.use.dropped {
		if v.unplaced += c.Bytes; v.unplaced >= rejoinBytes {
			v.add(minute, Counts{Watches: -v.watches})
			v.place(minute)
			v.add(minute, Counts{Watches: v.watches})
		}
	}
	v.add(minute, c)
}

func (v *visit) end() { v.count(Counts{Watches: -v.watches}) }

func (v *visit) place(minute int64) {
	v.user = v.shard.root.child(v.userKey, usersPerShard, minute)
	v.use = v.user.child(v.useKey, usesPerUser, minute)
	v.unplaced = 0
}

func (v *visit) add(minute int64, c Counts) {
	v.user.add(minute, c)
	v.use.add(minute, c)
}

// User is one user's part of a report. Its text is Printable.
type User struct {
	Name string
	// Counts covers all of the user's uses, listed or not.
	Counts
	Uses []Use
}

// Use is what a user did to one resource with one user agent.
type Use struct {
	Agent, Resource string
	Counts
}

// Heaviest returns at most so many users, each with at most so many uses, heaviest first.
func (t *Table) Heaviest(users, uses int) []User {
	var all []User
	for i := range t.shards {
		all = t.shards[i].appendUsers(all, t.clock.minute())
	}
	slices.SortFunc(all, func(a, b User) int { return cmp.Or(cmp.Compare(b.load(), a.load()), cmp.Compare(a.Name, b.Name)) })
	all = all[:min(len(all), users)]
	for i := range all {
		u := &all[i]
		slices.SortFunc(u.Uses, func(a, b Use) int {
			return cmp.Or(cmp.Compare(b.load(), a.load()), cmp.Compare(a.Resource, b.Resource), cmp.Compare(a.Agent, b.Agent))
		})
		u.Name, u.Uses = Printable(u.Name), u.Uses[:min(len(u.Uses), uses)]
		for j := range u.Uses {
			use := &u.Uses[j]
			use.Agent, use.Resource = Printable(use.Agent), Printable(use.Resource)
		}
	}
	return all
}

func (s *shard) appendUsers(users []User, minute int64) []User {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, n := range s.root.children {
		user := User{Name: n.key.name, Counts: n.counts(minute)}
		if user.load() == 0 {
			continue
		}
		for _, use := range n.children {
			if counts := use.counts(minute); counts.load() > 0 {
				resource := schema.GroupResource{Group: use.key.group, Resource: use.key.resource}
				user.Uses = append(user.Uses, Use{Agent: use.key.name, Resource: resource.String(), Counts: counts})
			}
		}
		users = append(users, user)
	}
	return users
}
