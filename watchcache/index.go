package watchcache

import (
	"slices"
	"strings"

	"k8s.io/apiserver/pkg/storage"
)

// index files entries by one label or field. It is part of every snapshot from the fill on, if it
// is declared, or else from when a selector needs it: see indexer.
type index struct {
	attribute
	tree
	// demand is nil for a declared index. It is shared between the index's forks.
	demand *demand
}

// declaredAttributes leaves out the names that no selector could use.
func declaredAttributes(names []string) (declared []attribute) {
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		if label, ok := strings.CutPrefix(name, storage.LabelIndex("")); ok {
			declared = append(declared, attribute{labelAttribute, label})
		} else if field, ok := strings.CutPrefix(name, storage.FieldIndex("")); ok {
			declared = append(declared, attribute{fieldAttribute, field})
		}
	}
	return declared
}

func (x index) declared() bool { return x.demand == nil }

func (x index) replace(old, e *Entry) {
	was, wasFiled := x.of(old)
	is, isFiled := x.of(e)
	if wasFiled && (!isFiled || was != is) {
		x.Delete(slot{value: was, entry: old})
	}
	if isFiled {
		x.Set(slot{value: is, entry: e})
	}
}

func (c *contents) index(a attribute) (index, bool) {
	for _, x := range c.indexes {
		if x.attribute == a {
			return x, true
		}
	}
	return index{}, false
}

// lookup is one way to find a selector's candidates.
type lookup struct {
	index      index
	term       term
	candidates int
}

// narrowest returns the existing index that leaves the fewest candidates.
func (c *contents) narrowest(selector *Selector, start string) (best lookup, found bool) {
	if !selector.recursive {
		return best, false
	}
	for _, t := range selector.terms {
		x, ok := c.index(t.attribute)
		if !ok {
			continue
		}
		l := lookup{index: x, term: t}
		for _, value := range t.values {
			l.candidates += x.count(value, start, selector.end)
		}
		if !found || l.candidates < best.candidates {
			best, found = l, true
		}
	}
	return best, found
}
