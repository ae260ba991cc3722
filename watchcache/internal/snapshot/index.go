package snapshot

import (
	"github.com/crowsnest/crowsnest/watchcache/internal/entry"
	"github.com/crowsnest/crowsnest/watchcache/internal/selector"
)

// index files entries by one label or field. It is part of every snapshot from the fill on, if it
// is declared, or else from when a selector needs it: see indexer.
type index struct {
	selector.Attribute
	tree
	// demand is nil for a declared index. It is shared between the index's forks.
	demand *demand
}

func (x index) declared() bool { return x.demand == nil }

func (x index) replace(old, e *entry.Entry) {
	was, wasFiled := x.Of(old)
	is, isFiled := x.Of(e)
	if wasFiled && (!isFiled || was != is) {
		x.Delete(slot{value: was, entry: old})
	}
	if isFiled {
		x.Set(slot{value: is, entry: e})
	}
}

func (c *contents) index(a selector.Attribute) (index, bool) {
	for _, x := range c.indexes {
		if x.Attribute == a {
			return x, true
		}
	}
	return index{}, false
}

// lookup is one way to find a selector's candidates.
type lookup struct {
	index      index
	term       selector.Term
	candidates int
}

// narrowest returns the existing index that leaves the fewest candidates.
func (c *contents) narrowest(sel *selector.Selector, start string) (best lookup, found bool) {
	if !sel.Recursive {
		return best, false
	}
	for _, t := range sel.Terms {
		x, ok := c.index(t.Attribute)
		if !ok {
			continue
		}
		l := lookup{index: x, term: t}
		for _, value := range t.Values {
			l.candidates += x.count(value, start, sel.End)
		}
		if !found || l.candidates < best.candidates {
			best, found = l, true
		}
	}
	return best, found
}
