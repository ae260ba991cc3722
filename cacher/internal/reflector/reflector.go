// Package reflector follows a resource from inside the server's process, for informers and subscribers.
//
// What it hands over are the cache's own entries. They never change, and need no cache to be read. So whoever
// keeps the latest of each key holds no second copy, outlives a rebuild, and always has the true old object.
package reflector

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"golang.org/x/time/rate"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/internal/apiwatch"
	"github.com/crowsnest/crowsnest/watchcache"
)

// LogInterval is the least time between two complaints of one kind about one consumer.
const LogInterval = 30 * time.Second

// Store is what a Reflector keeps up to date. Its keys are those of client-go, and it is called on one goroutine.
type Store interface {
	// Replace gives it the whole selection at a revision. After an error that is tried again.
	Replace(ctx context.Context, entries map[string]*watchcache.Entry, revision int64) error
	// Put is for an object that was created or changed, and Delete for one that is gone from the selection.
	Put(ctx context.Context, key string, e *watchcache.Entry)
	Delete(ctx context.Context, key string, revision int64)
	// Bookmark says that there is nothing more up to the revision.
	Bookmark(revision int64)
}

// Reflector keeps one watch open. It never resumes one: a watch in the process ends only when its history or
// its storage is gone, and a snapshot is right even after half a revision.
type Reflector struct {
	Source    *Source
	Selection Selection
	Store     Store
	// OnError, unless it is nil, learns why each watch has ended or could not begin, in the place of the log.
	OnError func(context.Context, error)

	// latest is the revision of the last snapshot or event.
	latest                int64
	expiryLog, failureLog rate.Sometimes
}

// Run returns when ctx has ended.
func (r *Reflector) Run(ctx context.Context) {
	r.expiryLog.Interval, r.failureLog.Interval = LogInterval, LogInterval
	if r.OnError == nil {
		r.OnError = r.log
	}
	apiwatch.Retry(ctx, r.follow, r.OnError)
}

func (r *Reflector) log(ctx context.Context, err error) {
	switch logger := klog.FromContext(ctx); {
	case apierrors.IsResourceExpired(err):
		r.expiryLog.Do(func() {
			logger.Info("A watch in the process has lost its place in the cache's history and will resynchronize", "cause", err)
		})
	case apierrors.IsTooManyRequests(err), errors.Is(err, storage.ErrStorageNotReady), errors.Is(err, apiwatch.ErrEnded),
		errors.Is(err, errRebound), errors.Is(err, errBehind):
		logger.V(2).Info("A watch in the process is waiting for the cache", "cause", err)
	default:
		r.failureLog.Do(func() { logger.Error(err, "A watch in the process has failed and will be tried again") })
	}
}

// follow passes on a snapshot and the changes after it, and returns why it had to stop.
func (r *Reflector) follow(ctx context.Context) error {
	b, err := r.Source.Bind(ctx)
	if err != nil {
		return err
	}
	// The end of the binding ends the watch, but must not cut the store's work short.
	watching, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	defer context.AfterFunc(b.lifetime, func() { stop(errRebound) })()
	w, err := r.open(watching, b)
	if err != nil {
		return err
	}
	defer w.Stop()

	// The snapshot is complete before the store hears of it. A slow one could otherwise lose its watch
	// halfway through every snapshot, and never learn of the later keys or of any deletion.
	for snapshot := map[string]*watchcache.Entry{}; ; {
		event, err := apiwatch.Next(watching, w)
		if err == nil {
			err = context.Cause(b.lifetime)
		}
		if err != nil {
			return err
		}
		obj, ok := event.Object.(object)
		if !ok {
			return fmt.Errorf("an event carries a %T, which has no metadata", event.Object)
		}
		switch revision := revisionOf(obj.GetResourceVersion()); {
		case snapshot == nil:
			r.apply(ctx, event.Type, obj, revision)
		case event.Type == watch.Added:
			key, e := entryOf(obj, revision)
			snapshot[key] = e
		case event.Type == watch.Bookmark && obj.GetAnnotations()[metav1.InitialEventsAnnotationKey] == "true":
			if err := r.Store.Replace(ctx, snapshot, revision); err != nil {
				return err
			}
			snapshot, r.latest = nil, revision
		}
	}
}

// open returns a watch that begins with a recent snapshot, which is no older than what the store has.
func (r *Reflector) open(ctx context.Context, b *Binding) (watch.Interface, error) {
	key, opts, err := r.Selection.Request(b.Resource)
	if err != nil {
		return nil, err
	}
	// Asking for a consistent snapshot instead could get one from etcd, ahead of what reads of the binding show.
	if err := b.catchUp(ctx, r.latest); err != nil {
		return nil, err
	}
	opts.Predicate.AllowWatchBookmarks = true
	opts.SendInitialEvents, opts.ResourceVersionMatch = new(true), metav1.ResourceVersionMatchNotOlderThan
	return b.Storage.Watch(ctx, key, opts)
}

func (r *Reflector) apply(ctx context.Context, kind watch.EventType, obj object, revision int64) {
	switch kind {
	case watch.Bookmark:
		r.Store.Bookmark(revision)
		return
	case watch.Deleted:
		r.Store.Delete(ctx, cache.MetaObjectToName(obj).String(), revision)
	default:
		key, e := entryOf(obj, revision)
		r.Store.Put(ctx, key, e)
	}
	r.latest = revision
}

type object interface {
	runtime.Object
	metav1.Object
}

// entryOf makes an entry only where there is no cache to have one.
func entryOf(obj object, revision int64) (key string, e *watchcache.Entry) {
	key = cache.MetaObjectToName(obj).String()
	switch obj := obj.(type) {
	case interface{ Entry() *watchcache.Entry }:
		e = obj.Entry()
	case runtime.CacheableObject:
		e = watchcache.NewStandalone(key, revision, obj.GetObject())
	default:
		e = watchcache.NewStandalone(key, revision, obj)
	}
	// The end of the entry's own key takes no further memory.
	if prefix, same := strings.CutSuffix(e.Key(), key); same {
		key = e.Key()[len(prefix):]
	}
	return key, e
}

// revisionOf is for resource versions that storage has made, which are always numbers.
func revisionOf(resourceVersion string) int64 {
	revision, _ := strconv.ParseInt(resourceVersion, 10, 64)
	return revision
}
