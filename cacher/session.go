package cacher

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/crowsnest/crowsnest/etcd3"
	"github.com/crowsnest/crowsnest/internal/pause"
	"github.com/crowsnest/crowsnest/internal/settings"
	"github.com/crowsnest/crowsnest/internal/telemetry"
	"github.com/crowsnest/crowsnest/internal/upkeep"
	"github.com/crowsnest/crowsnest/watchcache"
)

var errUnconfirmed = errors.New("its stream from etcd has resumed, and its keys are being compared with etcd's")

// session is one feed going into one cache. It ends, for good, at the first sign that the two
// could disagree.
//
// The store's goroutine calls fill, begin, follow and close, in that order. All else that a cache
// needs is done by the parts, each of which knows only its own inputs.
type session struct {
	ctx      context.Context
	end      context.CancelCauseFunc
	feed     *etcd3.Feed
	cache    *watchcache.Cache
	filledAt time.Time

	// Other records than the feed's have a decoder of their own, so that they cannot use up its patience.
	decoder, sideDecoder *decoder

	fresh    *freshness
	auditor  *auditor
	healer   *healer
	futures  *futureWatches
	backfill *backfill // from begin on

	ready, behind sessionGauge
	reduced       reducedModes
	leave         func() // the cluster's upkeep
}

func newSession(ctx context.Context, etcd *etcd3.Store, config watchcache.Config, tuning settings.Settings, metrics *telemetry.Resource) *session {
	s := &session{ready: sessionGauge{gauge: metrics.Ready}, behind: sessionGauge{gauge: metrics.Behind}}
	s.ctx, s.end = context.WithCancelCause(ctx)
	s.fresh = &freshness{ctx: s.ctx, metrics: metrics, readTimeout: tuning.FreshnessTimeout, turnTimeout: tuning.EtcdTimeout}
	config.BookmarksDue = s.fresh.prepareBookmarks
	s.cache = watchcache.New(config)
	s.feed = etcd.FeedCharging(s.ctx, s.cache.Incoming())
	s.fresh.cache, s.fresh.feed = s.cache, s.feed
	s.reduced = newReducedModes(s, etcd, metrics)

	s.decoder = &decoder{decode: etcd.Decode, cache: s.cache, patience: tuning.DecodePatience}
	s.sideDecoder = &decoder{decode: etcd.Decode, cache: s.cache, patience: min(tuning.DecodePatience, pause.PassingFault), holdsUpNoEvents: true}
	s.fresh.stuck = s.decoder.stuck
	s.healer = newHealer(s.ctx, s.cache, s.sideDecoder, s.decoder.renewPatience)
	s.futures = newFutureWatches(s.ctx, tuning.FreshnessTimeout, s.revision, s.feed.Current)
	s.auditor = &auditor{cache: s.cache, limit: etcd.Upkeep().Scan, outage: s.feed.Outage, metrics: metrics,
		keys: func(ctx context.Context, revision int64, pageKeys func(string) int64, visit func([]etcd3.Record) error) error {
			err := etcd.Scan(ctx, etcd3.Scan{Key: config.Prefix, Recursive: true, Revision: revision, KeysOnly: pageKeys}, visit)
			if restored := s.feed.Restored(); restored != nil {
				return restored
			}
			return err
		}}
	return s
}

func (s *session) revision() int64 { return s.cache.Snapshot().Revision() }

// fill waits out no failure to decode. No watch is open yet that it could end, and the healer retries.
func (s *session) fill() error {
	for {
		batch, entries, err := s.next(s.decoder.once)
		if err != nil {
			return err
		}
		if batch.Kind == etcd3.Filled {
			s.cache.Start(batch.Revision)
			s.filledAt = time.Now()
			s.healer.notice(unreadable(s.cache, "", 1))
			return nil
		}
		s.cache.Load(entries)
	}
}

// begin starts the upkeep of a filled cache.
func (s *session) begin(etcd *etcd3.Store, tuning settings.Settings, metrics *telemetry.Resource, mayBackfill bool) {
	limits := backfillLimits{budget: tuning.MemoryBudget, window: tuning.BackfillWindow}
	if mayBackfill {
		limits.revisions = tuning.BackfillRevisions
	}
	source := pastSource{read: s.feed.Past, limit: etcd.Upkeep().Scan, decode: s.entriesOf}
	s.backfill = newBackfill(s.ctx, s.cache, source, limits, metrics)
	s.ready.set(s.feed.Intact())
	s.leave = etcd.Upkeep().Join(&upkeep.Member{
		Current:       s.feed.Current,
		Revision:      s.revision,
		OnBeat:        s.onBeat,
		AuditInterval: tuning.AuditInterval,
		Audit: func() {
			if err := s.auditor.periodic(s.ctx); err != nil {
				s.end(err)
			}
		},
	})
}

func (s *session) onBeat(beat upkeep.Beat) {
	// The feed would say so too, but not while follow is stuck in decoding.
	if err := s.feed.Restored(); err != nil {
		s.end(err)
	}
	s.fresh.onBeat(beat)
	s.reduced.report()
	s.behind.set(s.fresh.doubt() != nil)
	s.ready.set(s.feed.Intact())
}

// follow applies the feed until the session has to end, and returns why.
func (s *session) follow() error {
	for {
		batch, entries, err := s.next(s.decoder.entries)
		if err != nil {
			return err
		}
		if batch.Kind == etcd3.Resumed {
			err = s.auditor.confirm(s.ctx)
		} else {
			err = s.cache.Apply(changesOf(batch.Records, entries), batch.Revision)
		}
		if err != nil {
			return err
		}
		if batch.Kind == etcd3.Changes && len(entries) == 0 {
			s.fresh.progressed()
		}
		s.healer.notice(entries)
	}
}

func (s *session) next(decode func(context.Context, []etcd3.Record) ([]*watchcache.Entry, error)) (etcd3.Batch, []*watchcache.Entry, error) {
	batch, err := s.feed.Next()
	if err != nil {
		return batch, nil, err
	}
	entries, err := decode(s.ctx, batch.Records)
	return batch, entries, err
}

// entriesOf is for records that did not come through the feed.
func (s *session) entriesOf(ctx context.Context, records []etcd3.Record) ([]*watchcache.Entry, error) {
	return s.sideDecoder.reusing(ctx, records, s.feed.Intact())
}

// mayYetHeal reports whether values that the fill could not decode have been failing only briefly.
func (s *session) mayYetHeal() bool {
	return time.Since(s.filledAt) < s.decoder.patience && len(unreadable(s.cache, "", 1)) > 0
}

// state says how well a filled cache follows etcd, and unless that is StateReady, why.
func (s *session) state() (State, error) {
	if err := s.feed.Outage(); err != nil {
		return StateResuming, fmt.Errorf("it has no stream from etcd: %w", err)
	}
	if !s.feed.Intact() {
		return StateResuming, errUnconfirmed
	}
	if err := cmp.Or(s.decoder.stuck(), s.fresh.doubt()); err != nil {
		return StateLagging, err
	}
	return StateReady, nil
}

// close ends the watches with the cause, or cleanly if that is nil.
func (s *session) close(cause error) {
	s.end(nil)
	s.feed.Stop()
	if s.backfill != nil {
		s.leave()
		s.backfill.wait()
	}
	s.healer.wait()
	s.futures.wait()
	s.ready.close()
	s.behind.close()
	s.reduced.close()
	s.cache.Close(cause)
}
