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

type filing struct {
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
	inUse  [attributeKinds]int
	serial int64
}

func newAudience(prefix string) audience {
	return audience{prefix: prefix, groups: map[string]*group{}, filed: map[filing][]*group{}, load: map[filing]int{}}
}

// add reports whether there was room.
func (a *audience) add(w *Watcher, identity string) bool {
	g := a.groups[identity]
	if g == nil {
		g = &group{selector: w.selector, identity: identity, term: a.choose(w.selector)}
		if a.heaviest(g.term)+g.selector.weight > maxLoad {
			return false
		}
		a.groups[identity] = g
		a.inUse[g.term.kind]++
		for _, value := range g.term.values {
			f := filing{g.term.attribute, value}
			a.filed[f] = append(a.filed[f], g)
			a.load[f] += g.selector.weight
		}
	}
	w.group, w.seat = g, len(g.watchers)
	g.watchers = append(g.watchers, w)
	return true
}

// heaviest is the highest load among the term's filings.
func (a *audience) heaviest(t term) (load int) {
	for _, value := range t.values {
		load = max(load, a.load[filing{t.attribute, value}])
	}
	return load
}

// choose takes the term with the least load. Selectors such as app=web,job=N thereby
// spread out over the part that tells them apart.
func (a *audience) choose(s *Selector) term {
	if !s.recursive {
		return term{attribute{kind: keyAttribute}, []string{s.start}}
	}
	terms := s.terms
	if s.start != a.prefix || len(terms) == 0 {
		terms = append(slices.Clip(terms), term{attribute{kind: prefixAttribute}, []string{s.start}})
	}
	return slices.MinFunc(terms, func(x, y term) int { return a.heaviest(x) - a.heaviest(y) })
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
	a.inUse[g.term.kind]--
	for _, value := range g.term.values {
		f := filing{g.term.attribute, value}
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
	dst = a.lookUp(dst, keyAttribute, "", key)
	for end := len(a.prefix); ; {
		dst = a.lookUp(dst, prefixAttribute, "", key[:end])
		slash := strings.IndexByte(key[end:], '/')
		if slash < 0 {
			break
		}
		end += slash + 1
	}
	var labels, fields attributes
	for _, e := range [...]*Entry{ev.before, ev.after} {
		if e == nil {
			continue
		}
		dst = a.lookUpAll(dst, labelAttribute, e.labels.Value(), labels)
		dst = a.lookUpAll(dst, fieldAttribute, e.fields, fields)
		labels, fields = e.labels.Value(), e.fields
	}
	return dst
}

// lookUpAll skips a set that is the same as the one done before.
func (a *audience) lookUpAll(dst []*group, kind attributeKind, set, done attributes) []*group {
	if a.inUse[kind] > 0 && set != done {
		for name, value := range set.all() {
			dst = a.lookUp(dst, kind, name, value)
		}
	}
	return dst
}

func (a *audience) lookUp(dst []*group, kind attributeKind, name, value string) []*group {
	for _, g := range a.filed[filing{attribute{kind, name}, value}] {
		if g.seen != a.serial {
			g.seen = a.serial
			dst = append(dst, g)
		}
	}
	return dst
}
