package cacher

import (
	"strings"

	"github.com/crowsnest/crowsnest/etcd3"
	"github.com/crowsnest/crowsnest/internal/telemetry"
)

// reducedMode is a lasting way in which a cache does less than it could, while its answers stay right.
type reducedMode struct {
	// label is the mode's name in crowsnest_reduced.
	label  string
	effect string
	// cause is nil unless the mode is in force.
	cause func() error
	gauge sessionGauge
}

// reducedModes is all that one session could be in.
type reducedModes []*reducedMode

func newReducedModes(s *session, etcd *etcd3.Store, metrics *telemetry.Resource) reducedModes {
	modes := reducedModes{
		{label: "no_progress", cause: s.feed.WhyNoProgress, effect: "consistent reads go to etcd, and there is no watch-list or backfill"},
		noCompaction(etcd),
		{label: "unpacked", cause: s.cache.WhyUnpacked, effect: "objects take about as much memory as in the stock cacher"},
	}
	for _, m := range modes {
		m.gauge.gauge = metrics.Reduced(m.label)
	}
	return modes
}

func noCompaction(etcd *etcd3.Store) *reducedMode {
	return &reducedMode{label: "no_compaction", cause: etcd.WhyNoCompaction, effect: "this server cannot take part in the compaction of etcd"}
}

// String describes the modes in force.
func (modes reducedModes) String() string {
	var inForce []string
	for _, m := range modes {
		if cause := m.cause(); cause != nil {
			inForce = append(inForce, m.effect+": "+cause.Error())
		}
	}
	return strings.Join(inForce, "; ")
}

// report brings the gauges up to date.
func (modes reducedModes) report() {
	for _, m := range modes {
		m.gauge.set(m.cause() != nil)
	}
}

func (modes reducedModes) close() {
	for _, m := range modes {
		m.gauge.close()
	}
}
