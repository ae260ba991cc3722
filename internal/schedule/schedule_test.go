package schedule

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/crowsnest/crowsnest/internal/expect"
)

const heartbeat = 5 * time.Second

// runFor returns when the scheduler has run for that long and stopped.
func runFor(t *testing.T, s *Scheduler, d time.Duration) {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	defer cancel()
	s.Run(ctx)
}

func newTestScheduler() *Scheduler { return New("etcd", heartbeat, func() int64 { return 0 }) }

func TestEveryQuietCacheGetsOneTurnARound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const caches, rounds = 240, 3
		s, reads, taken := newTestScheduler(), int64(0), make([]int, caches)
		for i := range caches {
			s.Join(&Member{
				Current:  func(context.Context) (int64, error) { reads++; return reads, nil },
				Revision: func() int64 { return 0 },
				OnBeat: func(beat Beat) {
					if beat.CatchUp {
						taken[i]++
					}
				},
			})
		}
		runFor(t, s, rounds*beatsPerRound*heartbeat+time.Second)
		expect.Equal(t, "reads of the revision", reads, rounds*beatsPerRound)
		for _, n := range taken {
			expect.Equal(t, "turns", n, rounds)
		}
	})
}

func TestWhoCatchesUp(t *testing.T) {
	members := make([]position, minCatchUps+4)
	for i := range members {
		members[i] = position{revision: 90, lastCatchUp: int64(i)}
	}
	members[0].revision, members[minCatchUps+3].revision = 100, 49
	expect.Equal(t, "turns", dueToCatchUp(members, 100, 50), []int{1, 2, 3, 4, 5, 6, 7, 8, minCatchUps + 3})
}

func TestOneMembersFailureIsNotTheClusters(t *testing.T) {
	for denied, want := range map[int]int{beatReaders - 1: 0, 5: 50} {
		synctest.Test(t, func(t *testing.T) {
			s, failed := newTestScheduler(), 0
			for i := range 5 {
				s.Join(&Member{
					Current: func(context.Context) (int64, error) {
						if i < denied {
							return 0, errors.New("permission denied")
						}
						return 1, nil
					},
					Revision: func() int64 { return 1 },
					OnBeat: func(beat Beat) {
						if beat.Err != nil {
							failed++
						}
					},
				})
			}
			runFor(t, s, 10*heartbeat+time.Second)
			expect.Equal(t, "failed beats", failed, want)
		})
	}
}

func TestAuditsTakeTurns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := New("etcd", time.Hour, nil)
		var running atomic.Int32
		audits := make([]int, 4)
		for i, interval := range []time.Duration{time.Minute, time.Minute, 0, time.Minute} {
			leave := s.Join(&Member{AuditInterval: interval, Audit: func() {
				expect.Equal(t, "audits at once", running.Add(1), 1)
				time.Sleep(time.Second)
				running.Add(-1)
				audits[i]++
			}})
			if i == 3 {
				leave()
			}
		}
		runFor(t, s, 170*time.Second)
		expect.Equal(t, "audits", audits, []int{2, 2, 0, 0})
	})
}

func TestStuckBackfillsLeaveRoomForAConfirmation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newTestScheduler()
		ctx, cancel := context.WithCancel(t.Context())
		var wg sync.WaitGroup
		defer wg.Wait()
		defer cancel()
		var running atomic.Int32
		start := func(urgency Urgency) int32 {
			for range 100 {
				wg.Go(func() {
					_ = s.Scan(ctx, urgency, func() error {
						running.Add(1)
						<-ctx.Done()
						return nil
					})
				})
			}
			synctest.Wait()
			return running.Load()
		}
		expect.Equal(t, "deferrable scans", start(Deferrable), maxScans-1)
		expect.Equal(t, "all scans", start(Urgent), maxScans)
	})
}
