package session

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/crowsnest/crowsnest/cacher/internal/status"
	"github.com/crowsnest/crowsnest/internal/memory"
	"github.com/crowsnest/crowsnest/internal/telemetry"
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
	{"no_progress", "consistent reads go to the store, and there is no backfill", func(s *Session) error { return s.feed.WhyNoProgress() }},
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

// Status describes the cache, and returns its memory.
func (r *Runner) Status() (status.ResourceStatus, memory.Usage) {
	st := r.state.Load()
	s := st.session
	if s == nil {
		state := status.StateRebuilding
		if st.sessions == 0 {
			state = status.StateFilling
		}
		return status.ResourceStatus{State: state, Cause: st.why().Error(), Rebuilds: st.sessions}, memory.Usage{}
	}
	stats := s.Cache.Stats()
	described := status.ResourceStatus{
		Rebuilds: st.sessions - 1, Revision: stats.Revision, HistoryFloor: stats.HistoryFloor, HistoryEvents: stats.HistoryEvents,
		Objects: stats.Entries, Unreadable: stats.Unreadable, Indexes: stats.Indexes,
		Watchers: stats.Starting + stats.Live + stats.Lagging, LaggingWatchers: stats.Lagging, Memory: status.MemoryOf(stats.Memory, 0),
	}
	for _, e := range unreadable(s.Cache, "", maxStatusKeys) {
		described.UnreadableKeys = append(described.UnreadableKeys, e.Key())
	}
	var cause error
	if described.State, cause = s.state(); cause != nil {
		described.Cause = cause.Error()
	}
	var reduced []string
	for _, mode := range reducedModes {
		if cause := mode.cause(s); cause != nil {
			reduced = append(reduced, mode.effect+": "+cause.Error())
		}
	}
	described.Reduced = strings.Join(reduced, "; ")
	return described, stats.Memory
}

// state says how well a filled cache follows its store, and unless that is StateReady, why.
func (s *Session) state() (status.State, error) {
	if err := s.feed.Outage(); err != nil {
		return status.StateResuming, fmt.Errorf("it has no stream from %s: %w", s.feed.Store, err)
	}
	if !s.feed.Intact() {
		return status.StateResuming, errUnconfirmed
	}
	if err := cmp.Or(s.decoder.stuck(), s.fresh.doubt()); err != nil {
		return status.StateLagging, err
	}
	return status.StateReady, nil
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
