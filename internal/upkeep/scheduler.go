// Package upkeep schedules what the caches on one etcd cluster ask of it unprompted.
//
// Left to itself each cache would poll etcd, and all would audit at the same moment after an
// outage. A [Scheduler] reads the revision once for all of them, lets them catch up in turns, runs
// their periodic audits one by one, and limits the scans that no client has asked for.
//
// It knows nothing of etcd: all work reaches it as functions.
package upkeep

import (
	"context"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

// Member is one cache.
type Member struct {
	// Current reads etcd's revision, and Revision returns the cache's.
	Current  func(context.Context) (int64, error)
	Revision func() int64
	// OnBeat is called at each heartbeat, by one goroutine for all members. It must not block.
	OnBeat func(Beat)
	// Audit is called once an AuditInterval, or never if that is zero.
	Audit         func()
	AuditInterval time.Duration

	// Each of these belongs to one of the scheduler's two goroutines.
	lastTurn int64 // the number of the beat at which the member was last told to catch up
	auditAt  time.Time
}

// Scheduler serves the members of one cluster for as long as Run lasts.
type Scheduler struct {
	heartbeat time.Duration
	compacted func() int64
	limit     limit
	joined    chan struct{}

	mu      sync.Mutex // guards members
	members []*Member
}

// NewScheduler takes the time between heartbeats, and a function that returns the last revision
// announced for compaction.
func NewScheduler(heartbeat time.Duration, compacted func() int64) *Scheduler {
	return &Scheduler{heartbeat: heartbeat, compacted: compacted, limit: newLimit(), joined: make(chan struct{}, 1)}
}

// Run returns when ctx has ended and no member is being called.
func (s *Scheduler) Run(ctx context.Context) {
	var wg sync.WaitGroup
	wg.Go(func() { s.audit(ctx) })
	s.beat(ctx)
	wg.Wait()
}

// Join adds a member. A call that is under way may outlast leave.
func (s *Scheduler) Join(m *Member) (leave func()) {
	m.auditAt = time.Now().Add(wait.Jitter(m.AuditInterval, auditJitter))
	s.mu.Lock()
	defer s.mu.Unlock()
	s.members = append(s.members, m)
	select {
	case s.joined <- struct{}{}:
	default:
	}
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.members = slices.DeleteFunc(s.members, func(other *Member) bool { return other == m })
	}
}

func (s *Scheduler) all() []*Member {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.members)
}

// auditJitter spreads out the audits of caches that were filled together.
const auditJitter = 0.2

// audit runs the periodic audits, one at a time.
func (s *Scheduler) audit(ctx context.Context) {
	for ctx.Err() == nil {
		var due <-chan time.Time
		if m := s.nextToAudit(); m != nil {
			if !m.auditAt.After(time.Now()) {
				m.Audit()
				m.auditAt = time.Now().Add(wait.Jitter(m.AuditInterval, auditJitter))
				continue
			}
			due = time.After(time.Until(m.auditAt))
		}
		select {
		case <-due:
		case <-s.joined:
		case <-ctx.Done():
		}
	}
}

func (s *Scheduler) nextToAudit() (next *Member) {
	for _, m := range s.all() {
		if m.AuditInterval > 0 && (next == nil || m.auditAt.Before(next.auditAt)) {
			next = m
		}
	}
	return next
}
