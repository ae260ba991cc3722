package watchcache

import (
	"fmt"
	"slices"
	"strings"
)

// These bound what dispatch evaluates for one event, whatever the watchers and the object are.
// A watcher that does not fit is not refused: it evaluates its selector itself.
const (
	// maxSharedWeight is the heaviest selector that dispatch evaluates.
	maxSharedWeight = 8
	// maxBucketWeight is the total weight of the selectors in one bucket.
	maxBucketWeight = 64
	// maxScopeAttributes is how many label names, and how many field names, an event is looked up
	// by in one scope, beside the declared ones.
	maxScopeAttributes = 32
)

// audience finds the watchers that an event may concern, in three steps:
//
//	scope  (a key or a prefix: the event's key is in at most one at each depth)
//	bucket (one value of a label or field, or none: the event looks up its old and new values)
//	group  (watchers with equal selectors: evaluated once for all of them)
//
// A group is in the buckets of one term of its selector. Each bucket may also have one group of
// self-served watchers, whose selectors differ; dispatch only rings its bell.
type audience struct {
	prefix   string // of all keys
	declared []attribute
	groups   map[string]*group // by identity
	scopes   map[string]*scope
	serial   int64 // of the event that is being looked up
}

// scope keeps one namespace's watchers from slowing another's events or using up its limits.
type scope struct {
	key     string
	groups  int
	inUse   []attributeUse
	buckets map[bucketKey]bucket // those with a value; made when the first is
	rest    bucket
}

type attributeUse struct {
	attribute
	groups int
}

type bucketKey struct {
	attribute
	value string
}

type bucket struct {
	groups []*group
	weight int
}

type group struct {
	identity string
	scope    *scope
	term     term
	// A group has either a selector or, if its watchers are self-served, a bell.
	selector *Selector
	bell     *bell
	watchers []*Watcher
	// seen is the last event that found the group, which its old and new values both may.
	seen int64
}

// noTerm leads to the bucket that every event of a scope finds.
var noTerm = term{values: []string{""}}

func newAudience(prefix string, declared []attribute) audience {
	return audience{prefix: prefix, declared: declared, groups: map[string]*group{}, scopes: map[string]*scope{}}
}

// add puts the watcher in a group. The identity is its selector's.
func (a *audience) add(w *Watcher, identity string) {
	g := a.groups[identity]
	if g == nil {
		g = a.groupFor(w.selector, identity)
	}
	w.group, w.indexInGroup = g, len(g.watchers)
	g.watchers = append(g.watchers, w)
}

func (a *audience) groupFor(selector *Selector, identity string) *group {
	s := a.scopes[selector.start]
	if s == nil {
		s = &scope{key: selector.start}
		a.scopes[s.key] = s
	}
	g := &group{identity: identity, scope: s, selector: selector}
	var shared bool
	if g.term, shared = s.place(selector, a.declared); !shared {
		g.identity = fmt.Sprintf("self-served %q %d %q %q", s.key, g.term.kind, g.term.name, g.term.values)
		if existing := a.groups[g.identity]; existing != nil {
			return existing
		}
		g.selector, g.bell = nil, newBell()
	}
	a.groups[g.identity] = g
	s.add(g)
	return g
}

func (a *audience) remove(w *Watcher) {
	g := w.group
	w.group = nil
	last := len(g.watchers) - 1
	g.watchers[w.indexInGroup] = g.watchers[last]
	g.watchers[w.indexInGroup].indexInGroup = w.indexInGroup
	if g.watchers = slices.Delete(g.watchers, last, last+1); last > 0 {
		return
	}
	delete(a.groups, g.identity)
	if g.scope.remove(g); g.scope.groups == 0 {
		delete(a.scopes, g.scope.key)
	}
}

// place chooses the term whose buckets a new selector goes in, and whether dispatch evaluates it.
func (s *scope) place(selector *Selector, declared []attribute) (_ term, shared bool) {
	terms := selector.terms[:min(len(selector.terms), maxSharedWeight)]
	if t := s.lightest(terms, maxTermValues, declared); selector.weight <= maxSharedWeight && s.weight(t)+selector.weight <= maxBucketWeight {
		return t, true
	}
	// With one value to a bell, there is one bell to a bucket.
	return s.lightest(terms, 1, declared), false
}

// lightest returns the term with the lightest buckets, among those that can be used. That spreads
// selectors such as app=web,job=N over the part that tells them apart.
func (s *scope) lightest(terms []term, maxValues int, declared []attribute) term {
	best := noTerm
	for _, t := range terms {
		usable := len(t.values) <= maxValues && (slices.Contains(declared, t.attribute) || s.hasRoomFor(t.attribute))
		if usable && (best.kind == noAttribute || s.weight(t) < s.weight(best)) {
			best = t
		}
	}
	return best
}

func (s *scope) hasRoomFor(a attribute) bool {
	sameKind := 0
	for _, use := range s.inUse {
		if use.attribute == a {
			return true
		}
		if use.kind == a.kind {
			sameKind++
		}
	}
	return sameKind < maxScopeAttributes
}

// weight is that of the term's heaviest bucket.
func (s *scope) weight(t term) (weight int) {
	for _, value := range t.values {
		weight = max(weight, s.bucket(bucketKey{t.attribute, value}).weight)
	}
	return weight
}

func (s *scope) bucket(key bucketKey) bucket {
	if key.kind == noAttribute {
		return s.rest
	}
	return s.buckets[key]
}

func (s *scope) setBucket(key bucketKey, b bucket) {
	switch {
	case key.kind == noAttribute:
		s.rest = b
	case len(b.groups) == 0:
		delete(s.buckets, key)
	case s.buckets == nil:
		s.buckets = map[bucketKey]bucket{key: b}
	default:
		s.buckets[key] = b
	}
}

func (s *scope) add(g *group) {
	s.count(g.term.attribute, 1)
	for _, value := range g.term.values {
		key := bucketKey{g.term.attribute, value}
		b := s.bucket(key)
		s.setBucket(key, bucket{append(b.groups, g), b.weight + g.weight()})
	}
}

func (s *scope) remove(g *group) {
	s.count(g.term.attribute, -1)
	for _, value := range g.term.values {
		key := bucketKey{g.term.attribute, value}
		b := s.bucket(key)
		s.setBucket(key, bucket{slices.DeleteFunc(b.groups, func(other *group) bool { return other == g }), b.weight - g.weight()})
	}
}

func (s *scope) count(a attribute, by int) {
	if s.groups += by; a.kind == noAttribute {
		return
	}
	i := slices.IndexFunc(s.inUse, func(use attributeUse) bool { return use.attribute == a })
	if i < 0 {
		i, s.inUse = len(s.inUse), append(s.inUse, attributeUse{attribute: a})
	}
	if s.inUse[i].groups += by; s.inUse[i].groups == 0 {
		s.inUse = slices.Delete(s.inUse, i, i+1)
	}
}

func (g *group) weight() int {
	if g.selector == nil {
		return 0
	}
	return g.selector.weight
}

// find appends to dst each group that might see the event, once.
func (a *audience) find(dst []*group, ev *event) []*group {
	a.serial++
	key := ev.key()
	for end := len(a.prefix); end < len(key); {
		dst = a.findInScope(dst, a.scopes[key[:end]], ev)
		slash := strings.IndexByte(key[end:], '/')
		if slash < 0 {
			break
		}
		end += slash + 1
	}
	return a.findInScope(dst, a.scopes[key], ev)
}

func (a *audience) findInScope(dst []*group, s *scope, ev *event) []*group {
	if s == nil {
		return dst
	}
	dst = a.collect(dst, s.rest)
	if ev.unreadable() {
		// With no labels or fields to go by, it concerns the whole scope.
		for _, b := range s.buckets {
			dst = a.collect(dst, b)
		}
		return dst
	}
	for _, use := range s.inUse {
		for _, e := range [...]*Entry{ev.before, ev.after} {
			if value, ok := use.of(e); ok {
				dst = a.collect(dst, s.buckets[bucketKey{use.attribute, value}])
			}
		}
	}
	return dst
}

func (a *audience) collect(dst []*group, b bucket) []*group {
	for _, g := range b.groups {
		if g.seen != a.serial {
			g.seen = a.serial
			dst = append(dst, g)
		}
	}
	return dst
}
