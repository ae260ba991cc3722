// Package session keeps a cache in step with its store.
//
// A [Session] is one feed going into one cache. It ends, for good, at the first sign that the two could
// disagree. Its watchers then get 410, and the [Runner] starts a new one from nothing.
//
// A session's parts each have one job, and can be run without a store:
//
//	decoder        makes entries of stored values, and waits out a passing fault
//	freshness      keeps the cache up with the store's revision
//	auditor        compares its keys and revisions with the store's
//	healer         decodes unreadable values again
//	backfill       reads history from before the fill
//	futureWatches  ends watches from revisions that the store does not have
package session

import (
	"context"
	"errors"
	"time"

	"github.com/crowsnest/crowsnest/internal/feed"
	"github.com/crowsnest/crowsnest/internal/pause"
	"github.com/crowsnest/crowsnest/internal/schedule"
	"github.com/crowsnest/crowsnest/internal/settings"
	"github.com/crowsnest/crowsnest/watchcache"
)

var errUnconfirmed = errors.New("its watch of the store has resumed, and its keys are being compared with the store's")

// Config describes the sessions of one resource.
type Config struct {
	Source   feed.Source
	Cache    watchcache.Config
	Settings settings.Settings
}

// Session is run by the Runner's goroutine, which calls fill, begin, follow and close in that order.
type Session struct {
	Cache *watchcache.Cache

	config   Config
	ctx      context.Context
	end      context.CancelCauseFunc
	feed     *feed.Feed
	filledAt time.Time

	// sideDecoder is for records that are not the feed's, so that they cannot start decoder's giveUpCooldown.
	decoder, sideDecoder *decoder

	fresh    *freshness
	healer   *healer
	futures  *futureWatches
	auditor  *auditor  // nil if the store has no archive
	backfill *backfill // from begin on
	leave    func()    // the scheduler, from begin on
}

func newSession(ctx context.Context, config Config) *Session {
	s, tuning, metrics := &Session{config: config}, config.Settings, config.Cache.Metrics
	s.ctx, s.end = context.WithCancelCause(ctx)
	s.fresh = &freshness{ctx: s.ctx, metrics: metrics, readTimeout: tuning.FreshnessTimeout, progressTimeout: tuning.StoreTimeout}
	config.Cache.BookmarksDue = s.fresh.prepareBookmarks
	s.Cache = watchcache.New(config.Cache)
	s.feed = config.Source.Follow(s.ctx, s.Cache.Incoming())

	s.decoder = &decoder{decode: config.Source.Decode, cache: s.Cache, retryFor: tuning.DecodePatience}
	s.sideDecoder = &decoder{decode: config.Source.Decode, cache: s.Cache, retryFor: min(tuning.DecodePatience, pause.TransientFaultTimeout), holdsUpNoEvents: true}
	s.fresh.cache, s.fresh.feed, s.fresh.stuck, s.fresh.store = s.Cache, s.feed, s.decoder.stuck, s.feed.Store
	s.healer = newHealer(s.ctx, s.Cache, s.sideDecoder, s.decoder.endCooldown)
	s.futures = newFutureWatches(s.ctx, tuning.FreshnessTimeout, s.Revision, s.feed.Current)
	if archive := s.feed.Archive(); archive != nil {
		s.auditor = &auditor{cache: s.Cache, archive: archive, limit: config.Source.Scheduler().Scan, outage: s.feed.Outage, metrics: metrics}
	}
	return s
}

// Revision is that of the latest snapshot.
func (s *Session) Revision() int64 { return s.Cache.Snapshot().Revision() }

// fill waits out no failure to decode. No watch is open yet that it could end, and the healer retries.
func (s *Session) fill() error {
	for {
		message, entries, err := s.next(s.decoder.once)
		if err != nil {
			return err
		}
		if message.Kind == feed.Filled {
			s.Cache.Start(message.Revision)
			s.filledAt = time.Now()
			s.healer.startIfUnreadable(unreadable(s.Cache, "", 1))
			return nil
		}
		s.Cache.Load(entries)
	}
}

// begin starts the background work of a filled cache.
func (s *Session) begin(mayBackfill bool) {
	tuning, scheduler := s.config.Settings, s.config.Source.Scheduler()
	member := &schedule.Member{Current: s.feed.Current, Revision: s.Revision, OnBeat: s.onBeat}
	limits := backfillLimits{budget: s.config.Cache.Budget.Limit(), window: tuning.BackfillWindow}
	if s.auditor != nil {
		member.AuditInterval, member.Audit = tuning.AuditInterval, func() {
			if err := s.auditor.periodic(s.ctx); err != nil {
				s.end(err)
			}
		}
		if mayBackfill {
			limits.revisions = tuning.BackfillRevisions
		}
	}
	source := historySource{archive: s.feed.Archive(), limit: scheduler.Scan, decode: s.entriesOf}
	s.backfill = newBackfill(s.ctx, s.Cache, source, limits, s.config.Cache.Metrics)
	s.leave = scheduler.Join(member)
}

func (s *Session) onBeat(beat schedule.Beat) {
	// The feed would say so too, but not while follow is stuck in decoding.
	if err := s.feed.Restored(); err != nil {
		s.end(err)
	}
	s.fresh.onBeat(beat)
}

// follow applies the feed until the session has to end, and returns why.
func (s *Session) follow() error {
	for {
		message, entries, err := s.next(s.decoder.entries)
		switch {
		case err != nil:
		case message.Kind == feed.Changes:
			if err = s.Cache.Apply(changesOf(message.Records, entries), message.Revision); err == nil && len(entries) == 0 {
				s.fresh.progressed()
			}
		case s.auditor != nil:
			err = s.auditor.confirm(s.ctx)
		}
		if err != nil {
			return err
		}
		s.healer.startIfUnreadable(entries)
	}
}

func (s *Session) next(decode func(context.Context, []feed.Record) ([]*watchcache.Entry, error)) (feed.Message, []*watchcache.Entry, error) {
	message, err := s.feed.Next()
	if err != nil {
		return message, nil, err
	}
	entries, err := decode(s.ctx, message.Records)
	return message, entries, err
}

// entriesOf is for records that did not come through the feed.
func (s *Session) entriesOf(ctx context.Context, records []feed.Record) ([]*watchcache.Entry, error) {
	return s.sideDecoder.reusing(ctx, records, s.feed.Intact())
}

// mayYetHeal reports whether values that the fill could not decode have been failing only briefly.
func (s *Session) mayYetHeal() bool {
	return time.Since(s.filledAt) < s.decoder.retryFor && s.Cache.Snapshot().Size().Unreadable > 0
}

// close ends the watches with the cause, or cleanly if that is nil.
func (s *Session) close(cause error) {
	s.end(nil)
	s.feed.Stop()
	if s.leave != nil {
		s.leave()
		s.backfill.waiters.Wait()
	}
	s.healer.wait()
	s.futures.watches.Wait()
	s.Cache.Close(cause)
}
