package cacher

// consistency is how recent an answer has to be.
type consistency int

const (
	linearizable consistency = iota
	notOlderThan             // with revision 0, any answer will do
	exact
)

// shape is how much of etcd a read would touch.
type shape int

const (
	singleKey shape = iota
	smallList       // has a limit and no selector
	largeList
)

// read is what routing needs to know of a Get or a GetList.
type read struct {
	consistency consistency
	revision    int64
	shape       shape
	// get is set for a Get, as opposed to a list of one key.
	get bool
}

// condition is what routing needs to know of a store.
type condition struct {
	ready bool
	// progress is set if etcd can tell a quiet cache that it is current.
	progress    bool
	transformed bool
	// revision is the cache's, and compacted the last that was announced for compaction.
	revision, compacted int64
}

type destination int

const (
	toCache destination = iota
	toEtcd
	// toWait is for a read that is too costly for etcd. It gets 429 unless the fill ends soon.
	toWait
)

func route(r read, c condition) destination {
	switch {
	case !c.ready && r.shape == largeList && r.consistency != exact:
		return toWait
	case !c.ready:
		return toEtcd
	// etcd words the refusal, and so all replicas agree on when it starts.
	case r.consistency == exact && r.revision < c.compacted:
		return toEtcd
	case !c.progress && (r.consistency == linearizable || r.revision > c.revision):
		return toEtcd
	// The cache holds plaintext, and would hide that a key has been withdrawn. Deleting an
	// undecryptable object starts with a Get that has to fail.
	case r.get && r.consistency == linearizable && c.transformed:
		return toEtcd
	}
	return toCache
}
