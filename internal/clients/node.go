package clients

import "strings"

const (
	// Minutes is how far back counts go, the current minute included.
	Minutes = 5
	// requestWeight is the bytes that a request weighs, whatever its answer. An open watch keeps that weight.
	requestWeight = 16 << 10
)

// Counts is what a client did in the last minutes, and the watches that it has open now.
type Counts struct {
	Lists, Bytes, Watches, Refusals, Writes int64
}

// load orders a report.
func (c Counts) load() int64 { return c.Bytes + requestWeight*(c.Lists+c.Refusals+c.Watches+c.Writes) }

// key names a user, or with a resource, a use.
type key struct{ name, group, resource string }

// node is a user or a use, or the root above some users. Its shard's lock guards it.
type node struct {
	key      key
	children []*node
	// dropped is set once the node has lost its place. Requests under way may still hold it.
	dropped bool

	// minute is the latest in past, which is indexed by the minute modulo its length.
	minute  int64
	past    [Minutes]minuteCounts
	watches int64
	// weight halves every minute.
	weight int64
}

// minuteCounts has narrow fields, since they are half of a node and so decide the size of a full table.
type minuteCounts struct {
	bytes                   int64
	lists, refusals, writes uint32
}

// advance forgets what is too old at a minute.
func (n *node) advance(minute int64) {
	if minute <= n.minute {
		return
	}
	for m := max(n.minute, minute-Minutes) + 1; m <= minute; m++ {
		n.past[m%Minutes] = minuteCounts{}
	}
	n.weight >>= minute - n.minute
	n.minute = minute
}

func (n *node) add(minute int64, c Counts) {
	n.advance(minute)
	p := &n.past[n.minute%Minutes]
	p.lists += uint32(c.Lists)
	p.bytes += c.Bytes
	p.refusals += uint32(c.Refusals)
	p.writes += uint32(c.Writes)
	n.watches += c.Watches
	c.Watches = max(c.Watches, 0) // a watch that ends takes no weight back
	n.weight += c.load()
}

func (n *node) counts(minute int64) Counts {
	n.advance(minute)
	c := Counts{Watches: n.watches}
	for _, p := range n.past {
		c.Lists += int64(p.lists)
		c.Bytes += p.bytes
		c.Refusals += int64(p.refusals)
		c.Writes += int64(p.writes)
	}
	return c
}

// child finds a child, or gives it one of a number of places.
func (n *node) child(k key, places int, minute int64) *node {
	for _, c := range n.children {
		if c.key == k {
			return c
		}
	}
	// The strings are parts of a request's, which may be far longer.
	c := &node{key: key{strings.Clone(k.name), strings.Clone(k.group), strings.Clone(k.resource)}, minute: minute}
	if len(n.children) < places {
		n.children = append(n.children, c)
		return c
	}
	place := n.lightest(minute)
	old := n.children[place]
	old.dropped, old.children = true, nil
	c.weight, n.children[place] = old.weight, c
	return c
}

// lightest returns the index of a child.
func (n *node) lightest(minute int64) (index int) {
	var least int64
	for i, c := range n.children {
		c.advance(minute)
		if weight := c.weight + requestWeight*c.watches; i == 0 || weight < least {
			index, least = i, weight
		}
	}
	return index
}
