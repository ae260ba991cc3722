// Package apiwatch holds the conventions of the watch API that etcd's watches and the cache's share.
package apiwatch

import (
	"context"
	"errors"
	"math"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/storage"
)

// Revision checks a watch's options, and returns the revision that they name, or 0.
//
// Callers in the process expect the versioner's own error for a malformed one. The registry gives
// that no HTTP status on a watch, so it would reach a client as 500. Requests from outside get a 400.
func Revision(ctx context.Context, opts storage.ListOptions) (int64, error) {
	if opts.WatchWithoutPrevKV && !opts.Predicate.Empty() {
		return 0, apierrors.NewInternalError(errors.New("watchWithoutPrevKV requires an empty predicate"))
	}
	revision, err := ParseRevision(opts.ResourceVersion)
	if _, overHTTP := request.RequestInfoFrom(ctx); err != nil && overHTTP {
		err = apierrors.NewBadRequest(err.Error())
	}
	return revision, err
}

// ParseRevision turns "" into 0, and a number beyond etcd's range into the largest within it.
func ParseRevision(resourceVersion string) (int64, error) {
	revision, err := storage.APIObjectVersioner{}.ParseResourceVersion(resourceVersion)
	return int64(min(revision, math.MaxInt64)), err
}

// TooLarge is the 504 for a request whose resource version, which is well formed, etcd has not reached.
func TooLarge(resourceVersion string, current int64, retrySeconds int) error {
	wanted, _ := storage.APIObjectVersioner{}.ParseResourceVersion(resourceVersion)
	return storage.NewTooLargeResourceVersionError(wanted, uint64(current), retrySeconds)
}

// WantsInitialEvents reports whether the watch starts with what exists.
func WantsInitialEvents(opts storage.ListOptions, revision int64) bool {
	if opts.SendInitialEvents != nil {
		return *opts.SendInitialEvents
	}
	return revision == 0
}

// WantsEndBookmark reports whether a bookmark closes the initial events.
func WantsEndBookmark(opts storage.ListOptions) bool {
	return opts.SendInitialEvents != nil && *opts.SendInitialEvents && opts.Predicate.AllowWatchBookmarks
}

// ErrorEvent is the last event of a watch that fails.
func ErrorEvent(err error) watch.Event {
	var known apierrors.APIStatus
	if !errors.As(err, &known) {
		known = apierrors.NewInternalError(err)
	}
	return watch.Event{Type: watch.Error, Object: new(known.Status())}
}

// IfBookmarked is a cause for closing a cache that only the watches with bookmarks are told. The
// others end without an error.
type IfBookmarked struct{ Err error }

func (e IfBookmarked) Error() string { return e.Err.Error() }
func (e IfBookmarked) Unwrap() error { return e.Err }

// Failed returns a watch that consists of the error.
func Failed(err error) watch.Interface { return ended(ErrorEvent(err)) }

// Closed returns a watch that has ended without an error.
func Closed() watch.Interface { return ended() }

func ended(events ...watch.Event) watch.Interface {
	result := make(chan watch.Event, len(events))
	for _, event := range events {
		result <- event
	}
	close(result)
	return watch.NewProxyWatcher(result)
}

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
