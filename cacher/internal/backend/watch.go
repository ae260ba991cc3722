package backend

import (
	"context"
	"fmt"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/internal/apiwatch"
	"github.com/crowsnest/crowsnest/internal/feed"
	"github.com/crowsnest/crowsnest/internal/pause"
)

const (
	minResumeDelay = 20 * time.Millisecond
	maxResumeDelay = 2 * time.Second
	// A watch that closes within minUsefulWatch has done no good, unless it delivered something.
	minUsefulWatch = time.Second
	// linger is how long a store without progress has for the next event of the same revision.
	linger = 10 * time.Millisecond
	// progressTimeout is how long a store that used to report progress may leave a revision open.
	progressTimeout = 30 * time.Second
)

// endedError is the end of one watch, after which another may go on.
type endedError struct{ error }

// follower turns a store's watches into whole revisions.
//
// Nothing in an event says that it is the last of its revision. So a revision is held back until a later
// event or a bookmark closes it, and the store is asked for that bookmark at once. Where none can be had,
// a short silence has to do, and a straggler ends the feed with ErrOutOfOrder.
type follower struct {
	*driver
	to feed.Writer
	// after is the last revision that was passed on, and held the events of a later one.
	after     int64
	held      []feed.Record
	heldSince time.Time
	// unconfirmedKeys has the keys of the last revision passed on, if only silence has closed that. A new watch repeats
	// it, so that a straggler cannot hide behind the end of the last.
	unconfirmedKeys sets.Set[string]
}

func (d *driver) Watch(ctx context.Context, after int64, to feed.Writer) error {
	f := &follower{driver: d, to: to, after: after}
	retry, worked := pause.Backoff{Min: minResumeDelay, Max: maxResumeDelay}, time.Now()
	for resumed := false; ; resumed = true {
		began, from := time.Now(), f.after
		err := f.watchOnce(ctx, resumed)
		f.held = nil // The end may have cut that revision short, so the next watch repeats it.
		ended, ok := err.(endedError)
		switch lasted := time.Since(began); {
		case apierrors.IsResourceExpired(err) || apierrors.IsGone(err):
			return fmt.Errorf("%w: %w", feed.ErrCompacted, err)
		case !ok || ctx.Err() != nil:
			return err
		case f.after > from || lasted > d.config.Patience || lasted > minUsefulWatch && ended.error == apiwatch.ErrEnded:
			worked = time.Now()
			retry.Reset()
		case time.Since(worked) > d.config.Patience:
			return contractError("its watches end with nothing to show: %v", ended.error)
		}
		to.Broke(ended.error)
		if err := f.awaitStore(ctx, &retry); err != nil {
			return err
		}
	}
}

// awaitStore returns nil if the watch can be resumed. A store that was restored would take our revision
// for a future one, or for one of its new history. Its revision shows that only until it has passed ours,
// and there is no audit. So one that has been away is listed again, once it is back.
func (f *follower) awaitStore(ctx context.Context, retry *pause.Backoff) error {
	var outage error
	for retry.Wait(ctx) {
		_, err := f.to.Current(ctx)
		if err == nil && outage != nil {
			return fmt.Errorf("the store was away, and may have been restored: %w", outage)
		} else if err == nil {
			return nil
		}
		outage = err
		f.to.Broke(err)
	}
	return context.Cause(ctx)
}

func (e endedError) Unwrap() error { return e.error }

func (f *follower) watchOnce(ctx context.Context, resumed bool) error {
	from := f.after
	if f.unconfirmedKeys != nil {
		from--
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	opts := storage.ListOptions{ResourceVersion: strconv.FormatInt(from, 10), Recursive: true, ProgressNotify: true, Predicate: storage.Everything}
	opts.Predicate.AllowWatchBookmarks, opts.WatchWithoutPrevKV = true, f.config.NamesSuffice
	overdue := time.AfterFunc(f.config.Timeout, cancel)
	w, err := f.Interface.Watch(ctx, f.config.Prefix, opts)
	if overdue.Stop(); err != nil {
		return endedError{err}
	}
	defer w.Stop()
	if err := f.to.Opened(resumed); err != nil {
		return err
	}
	f.progress.requests.Add(struct{}{}) // A store that refuses does so now.

	for err == nil {
		var recheck <-chan time.Time // Silence matters only while a revision is held.
		if len(f.held) > 0 && len(w.ResultChan()) == 0 {
			recheck = time.After(f.requestClose())
		}
		select {
		case event, open := <-w.ResultChan():
			if !open {
				return endedError{apiwatch.ErrEnded}
			}
			err = f.receive(event)
		case <-recheck:
			if len(w.ResultChan()) == 0 {
				err = f.giveUpWaiting()
			}
		case <-ctx.Done():
			return endedError{context.Cause(ctx)}
		}
	}
	return err
}

// requestClose asks for the bookmark that closes the held revision, and returns when to look again.
func (f *follower) requestClose() time.Duration {
	if f.WhyNoProgress() != nil {
		f.progress.probe()
		return linger
	}
	return f.to.RequestProgress(f.held[0].Revision)
}

// giveUpWaiting is for when the store has been silent with a revision held.
func (f *follower) giveUpWaiting() error {
	switch waited := time.Since(f.heldSince); {
	case f.WhyNoProgress() != nil && waited >= linger:
		keys := sets.New[string]()
		for _, r := range f.held {
			keys.Insert(r.Key)
		}
		defer func() { f.unconfirmedKeys = keys }()
		return f.flush(0)
	case waited > progressTimeout:
		f.progress.forget()
		return endedError{fmt.Errorf("the store has reported no progress for %v", progressTimeout)}
	}
	return nil
}

func (f *follower) receive(event watch.Event) error {
	switch event.Type {
	case watch.Error:
		return endedError{apierrors.FromObject(event.Object)}
	case watch.Bookmark:
		revision, err := revisionOf("a bookmark", event.Object)
		if err != nil || revision < f.after || len(f.held) > 0 && revision < f.held[0].Revision {
			return err
		}
		f.progress.answered()
		return f.flush(revision)
	case watch.Added, watch.Modified, watch.Deleted:
	default:
		return contractError("it sent an event of type %.40q", event.Type)
	}

	r, err := f.record(event.Object, event.Type == watch.Deleted)
	if err == nil && r.Revision == f.after && f.unconfirmedKeys.Has(r.Key) {
		return nil
	}
	if err == nil && len(f.held) > 0 && r.Revision != f.held[0].Revision {
		if r.Revision > f.held[0].Revision {
			err = f.flush(0)
		} else {
			err = fmt.Errorf("%w: %s at revision %d, after one at %d", feed.ErrOutOfOrder, r.Key, r.Revision, f.held[0].Revision)
		}
	}
	if err == nil && r.Revision <= f.after {
		err = fmt.Errorf("%w: %s at revision %d, when %d or later was due", feed.ErrOutOfOrder, r.Key, r.Revision, f.after+1)
	}
	r.Created = event.Type == watch.Added
	f.held, f.heldSince = append(f.held, r), time.Now()
	return err
}

// flush passes on the held revision, and that nothing else has changed up to another.
func (f *follower) flush(upTo int64) error {
	records := f.held
	if len(records) > 0 {
		upTo = max(upTo, records[0].Revision)
	}
	f.after, f.held, f.unconfirmedKeys = upTo, nil, nil
	return f.to.Changes(records, upTo)
}
