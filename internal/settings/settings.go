// Package settings holds everything that tunes a cacher.
//
// It is internal so that cacher.Option stays closed to users, while this module's tests and
// package cachertest can shorten the intervals that have no public option.
package settings

import (
	"time"

	"go.etcd.io/etcd/client/v3/kubernetes"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/internal/upstream"
)

// These are also the defaults of an etcd3.Pool.
const (
	DefaultHeartbeat    = 5 * time.Second
	DefaultStoreTimeout = time.Minute
)

// Settings is what the options of one call of cacher.Install, Wrap or Decorator add up to.
type Settings struct {
	// These have public options, which document them.
	Backend           generic.StorageDecorator
	MemoryBudget      int64
	MaxWatchers       int
	MaxFallbackScans  int
	BackfillRevisions int64
	AuditInterval     time.Duration
	SharedBytes       bool
	Packing           bool

	// HistoryWindow and HistoryMaxEvents, unless zero, replace the storage configuration's
	// values, free of its lower bounds.
	HistoryWindow    time.Duration
	HistoryMaxEvents int
	// HistoryMinEvents is how many events outlive the history window.
	HistoryMinEvents int
	// BackfillWindow is how long after the fill clients of the server before may still turn up.
	BackfillWindow time.Duration
	// CheckSharedEvery is how many objects are sent from shared bytes for each that is encoded again and compared.
	CheckSharedEvery int
	// EncodedIdle is how long an unused frame is kept.
	EncodedIdle time.Duration
	// BookmarkInterval is the time between a watcher's periodic bookmarks.
	BookmarkInterval time.Duration
	// WatchSettle and WatchQuiet say when an HTTP watch is suspended: see share.QuietWatches.
	WatchSettle, WatchQuiet time.Duration
	// Heartbeat is how often the store's revision is read, once for all caches.
	Heartbeat time.Duration
	// StoreTimeout is the longest that the store may owe an answer.
	StoreTimeout time.Duration
	// FreshnessTimeout is how long a read waits for the cache to reach a revision.
	FreshnessTimeout time.Duration
	// DecodePatience is how long a value may fail to decrypt or decode before clients are told so.
	DecodePatience time.Duration
	// ReadyGrace is how long after the start of a fill requests wait for it before they get 429.
	ReadyGrace time.Duration
	// MaxRebuildDelay is the longest pause between two fills of a cache.
	MaxRebuildDelay time.Duration
	// Logger, unless nil, takes the place of klog's for what each cache says of its own state.
	Logger *klog.Logger
	// OnConnect sees each etcd client before its first use.
	OnConnect func(*kubernetes.Client)
}

// Default returns the settings in force when no option is given.
func Default() Settings {
	return Settings{
		Packing:          true,
		MaxWatchers:      2_000_000,
		MaxFallbackScans: 4,
		AuditInterval:    5 * time.Minute,
		SharedBytes:      true,
		CheckSharedEvery: 5000,
		HistoryMinEvents: 100,
		BackfillWindow:   5 * time.Minute,
		EncodedIdle:      30 * time.Second,
		BookmarkInterval: time.Minute,
		WatchSettle:      250 * time.Millisecond,
		WatchQuiet:       10 * time.Second,
		Heartbeat:        DefaultHeartbeat,
		StoreTimeout:     DefaultStoreTimeout,
		FreshnessTimeout: upstream.FreshnessTimeout,
		DecodePatience:   upstream.DecodePatience,
		ReadyGrace:       time.Second,
		MaxRebuildDelay:  20 * time.Second,
	}
}
