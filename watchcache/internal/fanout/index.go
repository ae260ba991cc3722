package fanout

import (
	"fmt"
	"slices"
	"strings"

	"github.com/crowsnest/crowsnest/watchcache/internal/entry"
	"github.com/crowsnest/crowsnest/watchcache/internal/history"
	"github.com/crowsnest/crowsnest/watchcache/internal/selector"
)

// These bound what dispatch evaluates for one event, whatever the watchers and the object are.
// A watcher that does not fit is not refused: it evaluates its selector itself.
const (
	// maxBucketWeight is the total weight of the selectors in one bucket.
	maxBucketWeight = 64
	// maxScopeAttributes is how many label names, and how many field names, an event is looked up
	// by in one scope, beside the declared ones.
	maxScopeAttributes = 32
)

// watcherIndex finds the watchers that an event may concern, in three steps:
//
//	scope  (a key or a prefix: the event's key is in at most one at each depth)
//	bucket (one value of a label or field, or none: the event looks up its old and new values)
//	group  (watchers with equal selectors: evaluated once for all of them)
//
// A group is in the buckets of one term of its selector. Each bucket may also have one group of
// self-filtering watchers, whose selectors differ; dispatch only notifies them.
type watcherIndex struct {
	prefix   string // of all keys
	declared []selector.Attribute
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
	selector.Attribute
	groups int
}

type bucketKey struct {
	selector.Attribute
	value string
}

type bucket struct {
	groups []*group
	weight int
}

type group struct {
	identity string
	scope    *scope
	term     selector.Term
	// A group has either a selector or, if its watchers are self-filtering, a notifier.
	selector *selector.Selector
	notifier *notifier
	watchers []*Watcher
	// seen is the last event that found the group, which its old and new values both may.
	seen int64
}

// noTerm leads to the bucket that every event of a scope finds.
var noTerm = selector.Term{Values: []string{""}}

func newWatcherIndex(prefix string, declared []selector.Attribute) watcherIndex {
	return watcherIndex{prefix: prefix, declared: declared, groups: map[string]*group{}, scopes: map[string]*scope{}}
}

// add puts the watcher in a group. The identity is its selector's.
func (x *watcherIndex) add(w *Watcher, identity string) {
	g := x.groups[identity]
	if g == nil {
		g = x.groupFor(w.selector, identity)
	}
	w.group, w.indexInGroup = g, len(g.watchers)
	g.watchers = append(g.watchers, w)
}

func (x *watcherIndex) groupFor(sel *selector.Selector, identity string) *group {
	s := x.scopes[sel.Start]
	if s == nil {
		s = &scope{key: sel.Start}
		x.scopes[s.key] = s
	}
	g := &group{identity: identity, scope: s, selector: sel}
	var shared bool
	if g.term, shared = s.chooseTerm(sel, x.declared); !shared {
		g.identity = fmt.Sprintf("self-filtering %q %d %q %q", s.key, g.term.Kind, g.term.Name, g.term.Values)
		if existing := x.groups[g.identity]; existing != nil {
			return existing
		}
		g.selector, g.notifier = nil, newNotifier()
	}
	x.groups[g.identity] = g
	s.add(g)
	return g
}

func (x *watcherIndex) remove(w *Watcher) {
	g := w.group
	w.group = nil
	last := len(g.watchers) - 1
	g.watchers[w.indexInGroup] = g.watchers[last]
	g.watchers[w.indexInGroup].indexInGroup = w.indexInGroup
	if g.watchers = slices.Delete(g.watchers, last, last+1); last > 0 {
		return
	}
	delete(x.groups, g.identity)
	if g.scope.remove(g); g.scope.groups == 0 {
		delete(x.scopes, g.scope.key)
	}
}

// chooseTerm returns the term whose buckets a new selector goes in, and whether dispatch evaluates the selector.
func (s *scope) chooseTerm(sel *selector.Selector, declared []selector.Attribute) (_ selector.Term, shared bool) {
	terms := sel.Terms[:min(len(sel.Terms), selector.MaxLightWeight)]
	if t := s.lightest(terms, selector.MaxTermValues, declared); sel.Weight <= selector.MaxLightWeight && s.weight(t)+sel.Weight <= maxBucketWeight {
		return t, true
	}
	// With one value to a notifier, there is one notifier to a bucket.
	return s.lightest(terms, 1, declared), false
}

// lightest returns the term with the lightest buckets, among those that can be used. That spreads
// selectors such as app=web,job=N over the part that tells them apart.
func (s *scope) lightest(terms []selector.Term, maxValues int, declared []selector.Attribute) selector.Term {
	best := noTerm
	for _, t := range terms {
		usable := len(t.Values) <= maxValues && (slices.Contains(declared, t.Attribute) || s.hasRoomFor(t.Attribute))
		if usable && (best.Kind == selector.None || s.weight(t) < s.weight(best)) {
			best = t
		}
	}
	return best
}

func (s *scope) hasRoomFor(a selector.Attribute) bool {
	sameKind := 0
	for _, use := range s.inUse {
		if use.Attribute == a {
			return true
		}
		if use.Kind == a.Kind {
			sameKind++
		}
	}
	return sameKind < maxScopeAttributes
}

// weight is that of the term's heaviest bucket.
func (s *scope) weight(t selector.Term) (weight int) {
	for _, value := range t.Values {
		weight = max(weight, s.bucket(bucketKey{t.Attribute, value}).weight)
	}
	return weight
}

func (s *scope) bucket(key bucketKey) bucket {
	if key.Kind == selector.None {
		return s.rest
	}
	return s.buckets[key]
}

func (s *scope) setBucket(key bucketKey, b bucket) {
	switch {
	case key.Kind == selector.None:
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
	s.count(g.term.Attribute, 1)
	for _, value := range g.term.Values {
		key := bucketKey{g.term.Attribute, value}
		b := s.bucket(key)
		s.setBucket(key, bucket{append(b.groups, g), b.weight + g.weight()})
	}
}

func (s *scope) remove(g *group) {
	s.count(g.term.Attribute, -1)
	for _, value := range g.term.Values {
		key := bucketKey{g.term.Attribute, value}
		b := s.bucket(key)
		s.setBucket(key, bucket{slices.DeleteFunc(b.groups, func(other *group) bool { return other == g }), b.weight - g.weight()})
	}
}

func (s *scope) count(a selector.Attribute, by int) {
	if s.groups += by; a.Kind == selector.None {
		return
	}
	i := slices.IndexFunc(s.inUse, func(use attributeUse) bool { return use.Attribute == a })
	if i < 0 {
		i, s.inUse = len(s.inUse), append(s.inUse, attributeUse{Attribute: a})
	}
	if s.inUse[i].groups += by; s.inUse[i].groups == 0 {
		s.inUse = slices.Delete(s.inUse, i, i+1)
	}
}

func (g *group) weight() int {
	if g.selector == nil {
		return 0
	}
	return g.selector.Weight
}

// find appends to dst each group that might see the event, once.
func (x *watcherIndex) find(dst []*group, ev *history.Event) []*group {
	x.serial++
	key := ev.Key()
	for end := len(x.prefix); end < len(key); {
		dst = x.findInScope(dst, x.scopes[key[:end]], ev)
		slash := strings.IndexByte(key[end:], '/')
		if slash < 0 {
			break
		}
		end += slash + 1
	}
	return x.findInScope(dst, x.scopes[key], ev)
}

func (x *watcherIndex) findInScope(dst []*group, s *scope, ev *history.Event) []*group {
	if s == nil {
		return dst
	}
	dst = x.collect(dst, s.rest)
	if ev.Unreadable() {
		// With no labels or fields to go by, it concerns the whole scope.
		for _, b := range s.buckets {
			dst = x.collect(dst, b)
		}
		return dst
	}
	for _, use := range s.inUse {
		for _, e := range [...]*entry.Entry{ev.Before, ev.After} {
			if value, ok := use.Of(e); ok {
				dst = x.collect(dst, s.buckets[bucketKey{use.Attribute, value}])
			}
		}
	}
	return dst
}

func (x *watcherIndex) collect(dst []*group, b bucket) []*group {
	for _, g := range b.groups {
		if g.seen != x.serial {
			g.seen = x.serial
			dst = append(dst, g)
		}
	}
	return dst
}
