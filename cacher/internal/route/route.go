// Package route decides between the cache and the store, for every kind of read. A read that the cache
// cannot answer has a [Miss], which is known beforehand ([Foresee]) or found on trying. [Decide] then
// says where it goes.
package route

import "github.com/crowsnest/crowsnest/internal/apiwatch"

// Consistency is how recent an answer has to be.
type Consistency int

const (
	Linearizable Consistency = iota
	NotOlderThan             // with revision 0, any answer will do
	Exact
)

// Shape is how much of the store a read would touch.
type Shape int

const (
	SingleKey Shape = iota
	SmallList       // has a limit and no selector
	LargeList
)

type Verb int

const (
	List Verb = iota
	Get
	// Watch is for the start of a watch. What follows always comes from the cache.
	Watch
)

// Read is what routing needs to know of a request.
type Read struct {
	Verb        Verb
	Consistency Consistency
	Revision    int64
	// Version is the revision as the client gave it, which may be beyond the range of an int64.
	Version string
	Shape   Shape
}

// AtLeast is the Read for a resource version that is a lower bound, or absent.
func AtLeast(verb Verb, resourceVersion string) (Read, error) {
	if resourceVersion == "" {
		return Read{Verb: verb, Consistency: Linearizable}, nil
	}
	revision, err := apiwatch.ParseRevision(resourceVersion)
	return Read{Verb: verb, Consistency: NotOlderThan, Revision: revision, Version: resourceVersion}, err
}

// Condition is what routing needs to know of a cache.
type Condition struct {
	Filled bool
	// Progress is set if the store can tell a quiet cache that it is current.
	Progress bool
	// Transformed is set if values pass through a transformer, whose keys can go away.
	Transformed bool
	// Revision is the cache's, and Compacted the last that was announced for compaction.
	Revision, Compacted int64
}

// Miss is why the cache does not answer a read. It is an error so that an attempt can return it.
type Miss int

const (
	NoMiss Miss = iota
	MissOutside
	MissUnfilled
	MissCompacted
	MissNoProgress
	MissPlaintext
	MissLagging
	MissDecoding
	MissUnconfirmed
	MissInDoubt
	MissBeyondHistory
	MissUnreadable
	MissBackfilling
)

func (m Miss) Error() string {
	return [...]string{
		NoMiss:            "the cache answers",
		MissOutside:       "the key is outside what the cache follows",
		MissUnfilled:      "the cache is being filled",
		MissCompacted:     "the revision has been announced for compaction",
		MissNoProgress:    "this store cannot tell the cache that it is current",
		MissPlaintext:     "the cache would hide a withdrawn encryption key",
		MissLagging:       "the cache is behind the store",
		MissDecoding:      "the cache is behind the store, as a KMS or a conversion webhook fails or hangs",
		MissUnconfirmed:   "the cache's stream from the store broke, and it has not been confirmed since",
		MissInDoubt:       "the cache is being rebuilt or shut down",
		MissBeyondHistory: "the cache's history does not have the revision at hand",
		MissUnreadable:    "the cache could not decode the value",
		MissBackfilling:   "the store's history from before the server's start is still being read",
	}[m]
}

// Foresee returns the miss that is certain without trying.
func Foresee(r Read, c Condition) Miss {
	switch {
	case !c.Filled:
		return MissUnfilled
	// The store words the refusal, and so all replicas agree on when it starts.
	case r.Consistency == Exact && r.Revision < c.Compacted:
		return MissCompacted
	case !c.Progress && (r.Consistency == Linearizable || r.Revision > c.Revision):
		return MissNoProgress
	// Deleting an undecryptable object starts with a Get that has to fail.
	case r.Verb == Get && r.Consistency == Linearizable && c.Transformed:
		return MissPlaintext
	}
	return NoMiss
}

type Destination int

const (
	ToCache Destination = iota
	ToStore
	// ToStoreIfRoom is for a scan in the place of a cache in trouble. Trouble usually means overload,
	// which unlimited scans would turn into an outage.
	ToStoreIfRoom
	// ToStoreQueued is the same, but waits for room. It is for what stock would answer: a consistent
	// or exact list, and any read while the caches are being confirmed after an election.
	ToStoreQueued
	// ToStoreIfRoomSoon waits only as long as a read waits for the cache. The scans ahead may hang in a webhook.
	ToStoreIfRoomSoon
	// ToWait is for a read that is too costly for the store. It gets 429 unless the fill ends soon.
	ToWait
	// ToRetry is a 429, after which a watch can still resume where a 410 would make it list.
	ToRetry
)

func Decide(r Read, m Miss) Destination {
	watch := r.Verb == Watch
	consistent := r.Consistency == Linearizable && !watch
	switch {
	case m == NoMiss:
		return ToCache
	case m == MissUnfilled && (watch || r.Shape == LargeList && r.Consistency != Exact):
		return ToWait
	case m == MissBackfilling, m == MissInDoubt && watch:
		return ToRetry
	// The store's values would meet the same fault, and keep the request's seats for longer than stock does.
	case m == MissDecoding && !consistent:
		return ToRetry
	case r.Shape == SingleKey:
		return ToStore
	case m == MissDecoding:
		return ToStoreIfRoomSoon
	case m == MissUnconfirmed, m == MissLagging && (consistent || r.Consistency == Exact):
		return ToStoreQueued
	case m == MissLagging, m == MissInDoubt:
		return ToStoreIfRoom
	}
	return ToStore
}
