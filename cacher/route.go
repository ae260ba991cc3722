package cacher

// This file decides between the cache and etcd, for every kind of read. A read that the cache
// cannot answer has a miss, which is known beforehand (foresee) or found on trying. route then says
// where it goes, and answer.go carries that out.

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

type verb int

const (
	listVerb verb = iota
	getVerb
	// watchVerb is for the start of a watch. What follows always comes from the cache.
	watchVerb
)

// read is what routing needs to know of a request.
type read struct {
	verb        verb
	consistency consistency
	revision    int64
	// version is the revision as the client gave it, which may be beyond etcd's range.
	version string
	shape   shape
}

// condition is what routing needs to know of a store.
type condition struct {
	filled bool
	// progress is set if etcd can tell a quiet cache that it is current.
	progress    bool
	transformed bool
	// revision is the cache's, and compacted the last that was announced for compaction.
	revision, compacted int64
}

// miss is why the cache does not answer a read. It is an error so that an attempt can return it.
type miss int

const (
	noMiss miss = iota
	missOutside
	missUnfilled
	missCompacted
	missNoProgress
	missPlaintext
	missLagging
	missDecoding
	missUnconfirmed
	missInDoubt
	missBeyondHistory
	missUnreadable
	missBackfilling
)

func (m miss) Error() string {
	return [...]string{
		noMiss:            "the cache answers",
		missOutside:       "the key is outside what the cache follows",
		missUnfilled:      "the cache is being filled",
		missCompacted:     "the revision has been announced for compaction",
		missNoProgress:    "this etcd cannot tell the cache that it is current",
		missPlaintext:     "the cache would hide a withdrawn encryption key",
		missLagging:       "the cache is behind etcd",
		missDecoding:      "the cache is behind etcd, as a KMS or a conversion webhook fails or hangs",
		missUnconfirmed:   "the cache's stream from etcd broke, and it has not been confirmed since",
		missInDoubt:       "the cache is being rebuilt or shut down",
		missBeyondHistory: "the cache's history does not have the revision at hand",
		missUnreadable:    "the cache could not decode the value",
		missBackfilling:   "etcd's history from before the server's start is still being read",
	}[m]
}

// foresee returns the miss that is certain without trying.
func foresee(r read, c condition) miss {
	switch {
	case !c.filled:
		return missUnfilled
	// etcd words the refusal, and so all replicas agree on when it starts.
	case r.consistency == exact && r.revision < c.compacted:
		return missCompacted
	case !c.progress && (r.consistency == linearizable || r.revision > c.revision):
		return missNoProgress
	// Deleting an undecryptable object starts with a Get that has to fail.
	case r.verb == getVerb && r.consistency == linearizable && c.transformed:
		return missPlaintext
	}
	return noMiss
}

type destination int

const (
	toCache destination = iota
	toEtcd
	// toEtcdIfRoom is for a scan in the place of a cache in trouble. Trouble usually means overload,
	// which unlimited scans would turn into an outage.
	toEtcdIfRoom
	// toEtcdInTurn is the same, but waits for room. It is for what stock would answer: a consistent
	// list, and any read while the caches are being confirmed after an election.
	toEtcdInTurn
	// toEtcdIfRoomSoon waits only as long as a read waits for the cache. The scans ahead may hang in a webhook.
	toEtcdIfRoomSoon
	// toWait is for a read that is too costly for etcd. It gets 429 unless the fill ends soon.
	toWait
	// toRetry is a 429, after which a watch can still resume where a 410 would make it list.
	toRetry
)

func route(r read, m miss) destination {
	watch := r.verb == watchVerb
	consistent := r.consistency == linearizable && !watch
	switch {
	case m == noMiss:
		return toCache
	case m == missUnfilled && (watch || r.shape == largeList && r.consistency != exact):
		return toWait
	case m == missBackfilling, m == missInDoubt && watch:
		return toRetry
	// etcd's values would meet the same fault, and keep the request's seats for longer than stock does.
	case m == missDecoding && !consistent:
		return toRetry
	case r.shape == singleKey:
		return toEtcd
	case m == missDecoding:
		return toEtcdIfRoomSoon
	case m == missUnconfirmed, consistent && m == missLagging:
		return toEtcdInTurn
	case m == missLagging, m == missInDoubt:
		return toEtcdIfRoom
	}
	return toEtcd
}
