package cacher

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apiserver/pkg/registry/generic"

	"github.com/crowsnest/crowsnest/internal/settings"
)

const minMemoryBudget = 64 << 10

// Option changes one of the defaults of Install, Wrap or Decorator.
type Option func(*settings.Settings)

// WithBackend caches over the storage that open returns, in place of etcd, and sends writes to it. open
// is called once for each resource. docs/backends.md says what such a store has to provide.
func WithBackend(open generic.StorageDecorator) Option {
	return func(s *settings.Settings) { s.Backend = open }
}

// WithMemoryBudget bounds the bytes that all resources together hold beside their live objects:
// history, shared bytes, wire frames, indexes, old snapshots and read-ahead. With Install, a quarter as much
// again bounds the lists that have to be held whole.
//
// The default, which 0 also chooses, is an eighth of the memory of the cgroup or the machine, or a quarter of
// a GOMEMLIMIT that fits in it, from 16 MiB to 2 GiB. All Cachers of a process that have the default share it.
func WithMemoryBudget(bytes int64) Option {
	return func(s *settings.Settings) { s.MemoryBudget = bytes }
}

// WithMaxWatchers bounds the open watches of each resource. Further ones get 429, as do those of a
// user who has three quarters of what the others leave. system:masters, the server's loopback
// client and callers in the process are counted, but never refused. The default is 2,000,000.
func WithMaxWatchers(n int) Option {
	return func(s *settings.Settings) { s.MaxWatchers = n }
}

// WithMaxFallbackScans bounds the lists and watch-lists that read the store at once because a cache
// lags, over all resources. One more is let in for a cache that has none. Further ones queue, or get 429.
// With 0, all get 429. Administrators and the loopback client are exempt. The default is 4.
func WithMaxFallbackScans(n int) Option {
	return func(s *settings.Settings) { s.MaxFallbackScans = n }
}

// WithBackfillRevisions lets watches resume from up to n revisions before the server's start. It is
// for an owner who knows that a rollout changes no defaulting or conversion, and never applies to
// custom resources. The default is 0: such watches get 410, and their clients list again.
func WithBackfillRevisions(n int64) Option {
	return func(s *settings.Settings) { s.BackfillRevisions = n }
}

// WithAuditInterval says how often each cache's keys and revisions are compared with etcd's.
// With 0 that happens only after a broken stream. The default is five minutes.
func WithAuditInterval(interval time.Duration) Option {
	return func(s *settings.Settings) { s.AuditInterval = interval }
}

// WithSharedBytes(false) makes a server that called Install encode each response anew and whole, as it does
// with Wrap. The default is true.
func WithSharedBytes(on bool) Option {
	return func(s *settings.Settings) { s.SharedBytes = on }
}

// WithPacking(false) holds objects as they were decoded, in about as much memory as the stock cacher
// takes. It is the way out if packing is ever suspected of a fault. The default is true.
func WithPacking(on bool) Option {
	return func(s *settings.Settings) { s.Packing = on }
}

// Options are the same settings as command-line flags. Start from NewOptions. Each field is described at its Option.
type Options struct {
	// MemoryBudget of zero means the default.
	MemoryBudget      resource.QuantityValue
	MaxWatchers       int
	MaxFallbackScans  int
	BackfillRevisions int64
	AuditInterval     time.Duration
	SharedBytes       bool
	Packing           bool
}

// NewOptions returns the defaults.
func NewOptions() *Options {
	s := settings.Default()
	return &Options{MaxWatchers: s.MaxWatchers, MaxFallbackScans: s.MaxFallbackScans, BackfillRevisions: s.BackfillRevisions, AuditInterval: s.AuditInterval, SharedBytes: s.SharedBytes, Packing: s.Packing}
}

const (
	memoryBudgetFlag      = "crowsnest-memory-budget"
	maxWatchersFlag       = "crowsnest-max-watchers"
	maxFallbackScansFlag  = "crowsnest-max-fallback-scans"
	backfillRevisionsFlag = "crowsnest-backfill-revisions"
	auditIntervalFlag     = "crowsnest-audit-interval"
	sharedBytesFlag       = "crowsnest-shared-bytes"
	packingFlag           = "crowsnest-packing"
)

// AddFlags adds the --crowsnest-* flags.
func (o *Options) AddFlags(fs *pflag.FlagSet) {
	fs.Var(size{&o.MemoryBudget}, memoryBudgetFlag, "Memory for all that the caches hold beside their live objects, such as 512Mi. "+
		"0 means a quarter of a GOMEMLIMIT that fits the container or machine, or else an eighth of their memory, up to 2Gi.")
	fs.IntVar(&o.MaxWatchers, maxWatchersFlag, o.MaxWatchers, "Open watches per resource, of which one user may have three quarters. Further ones get 429, except for system:masters and the server itself.")
	fs.IntVar(&o.MaxFallbackScans, maxFallbackScansFlag, o.MaxFallbackScans, "Lists that may read the store at once while a cache lags. Further ones queue, or get 429.")
	fs.Int64Var(&o.BackfillRevisions, backfillRevisionsFlag, o.BackfillRevisions, "How many revisions before the server's start a watch may resume from. "+
		"Set it only if you know that the rollout changes no defaulting or conversion.")
	fs.DurationVar(&o.AuditInterval, auditIntervalFlag, o.AuditInterval, "Time between comparisons of each cache with etcd. 0 turns periodic ones off.")
	fs.BoolVar(&o.SharedBytes, sharedBytesFlag, o.SharedBytes, "Serve lists and initial events from bytes that all clients share. If false, each response is encoded anew.")
	fs.BoolVar(&o.Packing, packingFlag, o.Packing, "Hold objects in packed form. If false, they take about as much memory as in the stock cacher.")
}

// size is a quantity whose error says what is wanted, and not by a regular expression.
type size struct{ *resource.QuantityValue }

func (s size) Set(text string) error {
	if s.QuantityValue.Set(text) != nil {
		return errors.New("must be a number of bytes with a unit as in a Pod's resources, such as 600Mi or 2Gi, and no B")
	}
	return nil
}

// Validate returns an error, naming the flag, for each bad value.
func (o *Options) Validate() []error {
	s := settings.Default()
	o.Option()(&s)
	var errs []error
	for _, p := range problems(s) {
		errs = append(errs, fmt.Errorf("--%s %s", p.flag, p.text))
	}
	return errs
}

// Option returns the Option that applies all the fields.
func (o *Options) Option() Option {
	fields := *o
	return func(s *settings.Settings) {
		s.MemoryBudget = cmp.Or(fields.MemoryBudget.Value(), s.MemoryBudget)
		s.MaxWatchers, s.MaxFallbackScans = fields.MaxWatchers, fields.MaxFallbackScans
		s.BackfillRevisions, s.AuditInterval = fields.BackfillRevisions, fields.AuditInterval
		s.SharedBytes, s.Packing = fields.SharedBytes, fields.Packing
	}
}

type problem struct{ option, flag, text string }

func problems(s settings.Settings) []problem {
	return slices.Concat(
		atLeast("WithMemoryBudget", memoryBudgetFlag, cmp.Or(s.MemoryBudget, minMemoryBudget), minMemoryBudget),
		atLeast("WithMaxWatchers", maxWatchersFlag, s.MaxWatchers, 1),
		atLeast("WithMaxFallbackScans", maxFallbackScansFlag, s.MaxFallbackScans, 0),
		atLeast("WithBackfillRevisions", backfillRevisionsFlag, s.BackfillRevisions, 0),
		atLeast("WithAuditInterval", auditIntervalFlag, s.AuditInterval, 0),
	)
}

func atLeast[T cmp.Ordered](option, flag string, value, least T) []problem {
	if value >= least {
		return nil
	}
	return []problem{{option, flag, fmt.Sprintf("must be at least %v, got %v", least, value)}}
}

func checkOptions(s settings.Settings) error {
	var errs []error
	for _, p := range problems(s) {
		errs = append(errs, fmt.Errorf("cacher.%s %s", p.option, p.text))
	}
	return errors.Join(errs...)
}
