package apiwatch

import "context"

// Digests is how the caller of a watch learns what a revision means in the cache that serves it.
// It travels in the context, past the registry. Storage without a cache leaves it alone.
type Digests struct {
	// Revision, unless it is 0, makes the cache answer 410 if its content there does not have the digest Expected.
	Revision int64
	Expected uint64
	// At is set by the cache before Watch returns. It gives the digest of the resource at a revision, if that is known.
	At func(revision int64) (uint64, bool)
}

type digestsKey struct{}

// WithDigests returns the context for one call of Watch.
func WithDigests(ctx context.Context, d *Digests) context.Context {
	return context.WithValue(ctx, digestsKey{}, d)
}

// DigestsFrom returns nil if the caller has not asked for any.
func DigestsFrom(ctx context.Context) *Digests {
	d, _ := ctx.Value(digestsKey{}).(*Digests)
	return d
}
