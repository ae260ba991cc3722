package session

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/crowsnest/crowsnest/internal/telemetry"
	"github.com/crowsnest/crowsnest/watchcache"
)

// maxStatusKeys bounds the unreadable keys that the status view names.
const maxStatusKeys = 10

var errNoArchive = errors.New("the store is not etcd, and cannot be read at earlier revisions")

// reducedModes are the lasting ways in which a cache does less than it could, while its answers stay
// right. Each has its name in crowsnest_reduced.
var reducedModes = []struct {
	label, effect string
	cause         func(*Session) error
}{
	{"no_progress", "consistent reads go to the store, informers list and then watch, and there is no backfill", func(s *Session) error { return s.feed.WhyNoProgress() }},
	{"no_compaction", NoCompaction, func(s *Session) error { return s.config.Source.WhyNoCompaction() }},
	{"unpacked", "objects take about as much memory as in the stock cacher", func(s *Session) error { return s.Cache.WhyUnpacked() }},
	{"no_audit", "there is no audit or backfill", func(s *Session) error {
		if s.auditor == nil {
			return errNoArchive
		}
		return nil
	}},
}

// NoCompaction is the effect of feed.Source.WhyNoCompaction.
const NoCompaction = "this server cannot take part in the compaction of etcd"

// State says how well a cache follows its store.
type State int

const (
	Filling State = iota
	Rebuilding
	Ready
	Resuming
	Lagging
)

// Status describes a resource's cache at one moment.
type Status struct {
	watchcache.Stats
	State State
	// Cause is why the state is not Ready. Reduced says what the cache has to do without, and why.
	Cause, Reduced string
	Rebuilds       int64
	UnreadableKeys []string
}

// Status returns the present one.
func (r *Runner) Status() Status {
	st := r.state.Load()
	s := st.session
	switch {
	case st.sessions == 0:
		return Status{State: Filling, Cause: st.why().Error()}
	case s == nil:
		return Status{State: Rebuilding, Cause: st.why().Error(), Rebuilds: st.sessions}
	}
	status := Status{Stats: s.Cache.Stats(), Rebuilds: st.sessions - 1}
	for _, e := range unreadable(s.Cache, "", maxStatusKeys) {
		status.UnreadableKeys = append(status.UnreadableKeys, e.Key())
	}
	var cause error
	if status.State, cause = s.state(); cause != nil {
		status.Cause = cause.Error()
	}
	var reduced []string
	for _, mode := range reducedModes {
		if cause := mode.cause(s); cause != nil {
			reduced = append(reduced, mode.effect+": "+cause.Error())
		}
	}
	status.Reduced = strings.Join(reduced, "; ")
	return status
}

// state also says why it is not Ready.
func (s *Session) state() (State, error) {
	if err := s.feed.Outage(); err != nil {
		return Resuming, fmt.Errorf("it has no stream from %s: %w", s.feed.Store, err)
	}
	if !s.feed.Intact() {
		return Resuming, errUnconfirmed
	}
	if err := cmp.Or(s.decoder.stuck(), s.fresh.doubt()); err != nil {
		return Lagging, err
	}
	return Ready, nil
}

func (r *Runner) gauges() telemetry.Gauges {
	g, s := telemetry.Gauges{Reduced: map[string]bool{}}, r.state.Load().session
	for _, mode := range reducedModes {
		g.Reduced[mode.label] = s != nil && mode.cause(s) != nil
	}
	if s != nil {
		stats := s.Cache.Stats()
		g.Watchers, g.Memory, g.Unreadable, g.Ready, g.Behind = stats.Watchers, stats.Memory, stats.Unreadable, s.Intact(), s.fresh.doubt() != nil
	}
	return g
}
