package watchcache

import (
	"slices"
	"strings"
)

// maxLoad bounds the total weight of the selectors under one filing, all of which an event that
// finds it has to evaluate. Without it, one client's selectors could slow dispatch for everyone.
const maxLoad = 10_000

// group is the watchers with equal selectors, for whom an event is evaluated once.
type group struct {
	selector *Selector
	identity string
	term     term // what the group is filed under
	watchers []*Watcher
	// seen is the last event that found the group, which its old and new values both may.
	seen int64
}

// filing is where groups are found. Its scope is their selectors' key or prefix, so that one
// namespace's watchers neither slow another's events nor use up its limit.
type filing struct {
	scope string
	attribute
	value string
}

// audience finds the watchers that an event may concern. Each group is filed under one term of
// its selector, and an event looks up its own key, labels and fields, so the cost follows the
// size of the object and not the number of selectors.
type audience struct {
	prefix string // of all keys
	groups map[string]*group
	filed  map[filing][]*group
	load   map[filing]int
	inUse  map[string][attributeKinds]int // groups, by scope and kind of term
	serial int64
}

func newAudience(prefix string) audience {
	return audience{prefix: prefix, groups: map[string]*group{}, filed: map[filing][]*group{}, load: map[filing]int{}, inUse: map[string][attributeKinds]int{}}
}

// add reports whether there was room.
func (a *audience) add(w *Watcher, identity string) bool {
	g := a.groups[identity]
	if g == nil {
		g = &group{selector: w.selector, identity: identity, term: a.choose(w.selector)}
		if a.heaviest(g.selector.start, g.term)+g.selector.weight > maxLoad {
			return false
		}
		a.groups[identity] = g
		a.count(g, 1)
		for _, value := range g.term.values {
			f := filing{g.selector.start, g.term.attribute, value}
			a.filed[f] = append(a.filed[f], g)
			a.load[f] += g.selector.weight
		}
	}
	w.group, w.seat = g, len(g.watchers)
	g.watchers = append(g.watchers, w)
	return true
}

// heaviest is the highest load among the term's filings.
func (a *audience) heaviest(scope string, t term) (load int) {
	for _, value := range t.values {
		load = max(load, a.load[filing{scope, t.attribute, value}])
	}
	return load
}

// choose takes the term with the least load. Selectors such as app=web,job=N thereby spread out
// over the part that tells them apart.
func (a *audience) choose(s *Selector) term {
	if len(s.terms) == 0 {
		return term{values: []string{""}}
	}
	return slices.MinFunc(s.terms, func(x, y term) int { return a.heaviest(s.start, x) - a.heaviest(s.start, y) })
}

func (a *audience) count(g *group, by int) {
	inUse := a.inUse[g.selector.start]
	inUse[g.term.kind] += by
	if a.inUse[g.selector.start] = inUse; inUse == [attributeKinds]int{} {
		delete(a.inUse, g.selector.start)
	}
}

func (a *audience) remove(w *Watcher) {
	g := w.group
	w.group = nil
	last := len(g.watchers) - 1
	g.watchers[w.seat] = g.watchers[last]
	g.watchers[w.seat].seat = w.seat
	if g.watchers = slices.Delete(g.watchers, last, last+1); last > 0 {
		return
	}
	delete(a.groups, g.identity)
	a.count(g, -1)
	for _, value := range g.term.values {
		f := filing{g.selector.start, g.term.attribute, value}
		a.load[f] -= g.selector.weight
		if a.filed[f] = slices.DeleteFunc(a.filed[f], func(other *group) bool { return other == g }); len(a.filed[f]) == 0 {
			delete(a.filed, f)
			delete(a.load, f)
		}
	}
}

// find appends to dst each group that might see the event, once.
func (a *audience) find(dst []*group, ev *event) []*group {
	if ev.unreadable() {
		// With no labels or fields to go by, it concerns everyone who covers the key.
		for _, g := range a.groups {
			if g.selector.covers(ev.key()) {
				dst = append(dst, g)
			}
		}
		return dst
	}
	a.serial++
	key := ev.key()
	for end := len(a.prefix); end < len(key); {
		dst = a.findInScope(dst, key[:end], ev)
		slash := strings.IndexByte(key[end:], '/')
		if slash < 0 {
			break
		}
		end += slash + 1
	}
	return a.findInScope(dst, key, ev)
}

func (a *audience) findInScope(dst []*group, scope string, ev *event) []*group {
	inUse, ok := a.inUse[scope]
	if !ok {
		return dst
	}
	dst = a.lookUp(dst, filing{scope: scope})
	var done [attributeKinds]attributes
	for _, e := range [...]*Entry{ev.before, ev.after} {
		if e == nil {
			continue
		}
		sets := [attributeKinds]attributes{labelAttribute: e.labels.Value(), fieldAttribute: e.fields}
		for kind, set := range sets {
			if inUse[kind] == 0 || set == done[kind] {
				continue
			}
			for name, value := range set.all() {
				dst = a.lookUp(dst, filing{scope, attribute{attributeKind(kind), name}, value})
			}
		}
		done = sets
	}
	return dst
}

func (a *audience) lookUp(dst []*group, f filing) []*group {
	for _, g := range a.filed[f] {
		if g.seen != a.serial {
			g.seen = a.serial
			dst = append(dst, g)
		}
	}
	return dst
}
