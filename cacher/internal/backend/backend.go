// Package backend makes the source of a feed out of any storage.Interface. docs/backends.md says what
// such a store has to provide.
package backend

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"math"
	"reflect"
	"strconv"
	"strings"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/internal/compact"
	"github.com/crowsnest/crowsnest/internal/feed"
	"github.com/crowsnest/crowsnest/internal/memory"
	"github.com/crowsnest/crowsnest/internal/schedule"
)

// pageSize is how many objects are asked for, and so held decoded, at a time.
const pageSize = 500

const name = "the backend"

// Config describes one resource in a store.
type Config struct {
	Store   storage.Interface
	Destroy func() // may be nil
	// Prefix starts every key, and ends with a slash.
	Prefix           string
	KeyFunc          func(runtime.Object) (string, error)
	NewFunc, NewList func() runtime.Object
	// NamesSuffice says that a DELETED event needs only the name, the namespace and the revision.
	NamesSuffice bool
	// Timeout is the longest that the store may owe an answer. Heartbeat is how often its revision is read.
	Timeout, Heartbeat time.Duration
	// Patience is how long watches may keep failing, as on a value that cannot be decoded, before the feed ends.
	Patience time.Duration
}

// Source is a feed.Source. What it does not declare goes straight to the store.
type Source struct {
	storage.Interface
	config    Config
	scheduler *schedule.Scheduler
	progress  *progress
	stop      context.CancelFunc
	wg        sync.WaitGroup
}

// New takes over the store, until Close.
func New(config Config) *Source {
	ctx, stop := context.WithCancel(klog.NewContext(context.Background(), klog.Background().WithName("crowsnest").WithValues("prefix", config.Prefix)))
	s := &Source{Interface: config.Store, config: config, scheduler: schedule.New(name, config.Heartbeat, config.Store.CompactRevision), stop: stop}
	s.progress = newProgress(ctx, func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, config.Timeout)
		defer cancel()
		return config.Store.RequestWatchProgress(ctx) //nolint:staticcheck // There is no other way to ask, and stock calls it too.
	})
	s.wg.Go(func() { s.scheduler.Run(ctx) })
	return s
}

// Close implements feed.Source.
func (s *Source) Close() {
	s.stop()
	s.wg.Wait()
	s.progress.requests.Wait()
	if s.config.Destroy != nil {
		s.config.Destroy()
	}
}

// Follow implements feed.Source.
func (s *Source) Follow(ctx context.Context, account *memory.Account) *feed.Feed {
	d := &driver{Source: s, timeline: feed.NewTimeline(), objectType: reflect.TypeOf(s.config.NewFunc())}
	return feed.Start(ctx, d, feed.Config{Store: name, Prefix: s.config.Prefix, Timeline: d.timeline, Account: account, LogInterval: s.config.Timeout})
}

// Decode implements feed.Source. The store has done that already.
func (s *Source) Decode(_ context.Context, r feed.Record) (runtime.Object, error) {
	if r.Object == nil {
		return nil, errors.New("the store has no bytes to decode again")
	}
	return r.Object, nil
}

// ReadError implements feed.Source.
func (s *Source) ReadError(failures iter.Seq2[string, error]) error {
	for key, err := range failures {
		return storage.NewInternalError(fmt.Errorf("%w (key %q)", err, key))
	}
	return nil
}

// Scheduler implements feed.Source. Nothing says that two stores share their revisions, so each has its own.
func (s *Source) Scheduler() *schedule.Scheduler { return s.scheduler }

// WhyNoCompaction implements feed.Source. That is the store's own business.
func (s *Source) WhyNoCompaction() error { return nil }

// driver is a feed.Driver.
type driver struct {
	*Source
	timeline   *feed.Timeline
	objectType reflect.Type
}

func (d *driver) RequestProgress()     { d.progress.request() }
func (d *driver) WhyNoProgress() error { return d.progress.whyNot() }

// CurrentRevision takes the revision of a short list from a store that has no better way.
func (d *driver) CurrentRevision(ctx context.Context) (int64, error) {
	d.progress.probe()
	floor := d.timeline.Highest()
	limited, cancel := context.WithTimeout(ctx, d.config.Timeout)
	defer cancel()
	if current, err := d.GetCurrentResourceVersion(limited); err == nil && current > 0 && current < math.MaxInt64 {
		d.timeline.CheckRead(int64(current), floor)
		return int64(current), nil
	}
	_, revision, _, err := d.page(limited, d.config.Prefix, true, 1, "")
	return revision, err
}

// page returns one page of a consistent list, its revision, and the token for the next.
func (d *driver) page(ctx context.Context, key string, recursive bool, limit int64, token string) (list runtime.Object, revision int64, next string, err error) {
	ctx, cancel := context.WithTimeout(ctx, d.config.Timeout)
	defer cancel()
	opts := storage.ListOptions{Recursive: recursive, Predicate: storage.Everything}
	opts.Predicate.Limit, opts.Predicate.Continue = limit, token
	floor, list := d.timeline.Highest(), d.config.NewList()
	if err := d.GetList(ctx, key, opts, list); err != nil {
		return nil, 0, "", err
	}
	header, err := meta.ListAccessor(list)
	if err == nil {
		revision, err = parseRevision("a list", header.GetResourceVersion())
	}
	if err != nil {
		return nil, 0, "", err
	}
	if token == "" {
		d.timeline.CheckRead(revision, floor)
	}
	return list, revision, header.GetContinue(), nil
}

func (d *driver) Scan(ctx context.Context, key string, recursive bool, visit func([]feed.Record) error) (int64, error) {
	var first int64
	for token := ""; first == 0 || token != ""; {
		list, revision, next, err := d.page(ctx, key, recursive, pageSize, token)
		switch first = cmp.Or(first, revision); {
		case err != nil:
			return 0, err
		case revision != first:
			return 0, contractError("the pages of one list have the revisions %d and %d", first, revision)
		case next != "" && next == token:
			return 0, contractError("a list returns the continue token that it was given")
		}
		records := make([]feed.Record, 0, meta.LenList(list))
		// Each item gets memory of its own, so that none keeps its page alive.
		err = meta.EachListItemWithAlloc(list, func(obj runtime.Object) error {
			r, err := d.record(obj, false)
			if err == nil && r.Revision > revision {
				err = contractError("a list at revision %d has %s at revision %d", revision, r.Key, r.Revision)
			}
			records = append(records, r)
			return err
		})
		if err == nil {
			err = visit(records)
		}
		if token = next; err != nil {
			return 0, err
		}
	}
	return first, nil
}

func (d *driver) record(obj runtime.Object, deleted bool) (r feed.Record, err error) {
	if cacheable, ok := obj.(runtime.CacheableObject); ok {
		obj = cacheable.GetObject()
	}
	if reflect.TypeOf(obj) != d.objectType {
		return r, contractError("it sent a %T in place of a %v", obj, d.objectType)
	}
	if r.Key, err = d.config.KeyFunc(obj); err != nil {
		return r, contractError("one of its objects has no key: %v", err)
	}
	if r.Key+"/" == d.config.Prefix {
		r.Key = d.config.Prefix // It has no name.
	}
	if !strings.HasPrefix(r.Key, d.config.Prefix) {
		return r, contractError("the key %q of one of its objects is not under %q", r.Key, d.config.Prefix)
	}
	if r.Deleted = deleted; !deleted {
		r.Object, r.ObjectSize = obj, compact.Measure(obj)
	}
	r.Revision, err = revisionOf(r.Key, obj)
	return r, err
}

func revisionOf(what string, obj runtime.Object) (int64, error) {
	object, err := meta.Accessor(obj)
	if err != nil {
		return 0, contractError("%s has no metadata", what)
	}
	return parseRevision(what, object.GetResourceVersion())
}

func parseRevision(what, resourceVersion string) (int64, error) {
	revision, err := strconv.ParseInt(resourceVersion, 10, 64)
	if err != nil || revision <= 0 || strconv.FormatInt(revision, 10) != resourceVersion {
		return 0, contractError("%s has the resource version %.40q, which is not a positive number", what, resourceVersion)
	}
	return revision, nil
}

func contractError(format string, args ...any) error {
	return fmt.Errorf("the store breaks its contract: "+format, args...)
}
