// Package settings holds everything that tunes a cacher.
//
// It is internal so that cacher.Option stays closed to users, while this module's tests can
// shorten the intervals that have no public option.
package settings

import (
	"time"

	"go.etcd.io/etcd/client/v3/kubernetes"
)

// These are also the defaults of an etcd3.Pool.
const (
	DefaultHeartbeat   = 5 * time.Second
	DefaultEtcdTimeout = time.Minute
)

// Settings is what the options of one cacher.Wrap or cacher.Decorator call add up to.
type Settings struct {
	// These have public options, which document them.
	MemoryBudget      int64
	MaxWatchers       int
	MaxFallbackScans  int
	BackfillRevisions int64
	AuditInterval     time.Duration
	SharedBytes       bool
	Unpacked          bool

	// DefaultBudget equals MemoryBudget unless an option has chosen that.
	DefaultBudget int64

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
	// FormIdle is how long an unused decoded object or wire frame is kept.
	FormIdle time.Duration
	// BookmarkInterval is the time between a watcher's periodic bookmarks.
	BookmarkInterval time.Duration
	// Heartbeat is how often etcd's revision is read, once for all caches.
	Heartbeat time.Duration
	// EtcdTimeout is the longest that etcd may owe an answer.
	EtcdTimeout time.Duration
	// FreshnessTimeout is how long a read waits for the cache to reach a revision.
	FreshnessTimeout time.Duration
	// DecodePatience is how long a value may fail to decrypt or decode before clients are told so.
	DecodePatience time.Duration
	// ReadyGrace is how long after the start of a fill requests wait for it before they get 429.
	ReadyGrace time.Duration
	// OnConnect sees each etcd client before its first use.
	OnConnect func(*kubernetes.Client)
}

// Default returns the settings in force when no option is given.
func Default() Settings {
	budget := defaultMemoryBudget()
	return Settings{
		MemoryBudget:     budget,
		DefaultBudget:    budget,
		MaxWatchers:      2_000_000,
		MaxFallbackScans: 4,
		AuditInterval:    5 * time.Minute,
		SharedBytes:      true,
		CheckSharedEvery: 5000,
		HistoryMinEvents: 100,
		BackfillWindow:   5 * time.Minute,
		FormIdle:         30 * time.Second,
		BookmarkInterval: time.Minute,
		Heartbeat:        DefaultHeartbeat,
		EtcdTimeout:      DefaultEtcdTimeout,
		FreshnessTimeout: 3 * time.Second,
		DecodePatience:   30 * time.Second,
		ReadyGrace:       time.Second,
	}
}
