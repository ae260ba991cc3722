package cases

import (
	"context"
	"fmt"
	"net/http"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/settings"
)

// The test runs all that is periodic fifty times as fast. A slow machine only lessens the count.
func TestUnusedResourcesKeepEtcdBusy(t *testing.T) {
	const resources, messagesPerSecond, speedup = 200, 10, 50
	s := newScene(t)
	defaults := settings.Default()
	f := s.fleet(func(s *settings.Settings) {
		s.Heartbeat /= speedup
		s.BookmarkInterval /= speedup
		s.AuditInterval /= speedup
	})
	stores := f.addCaches(resources)
	stop := testenv.Repeat(t, defaults.Heartbeat/speedup/4, func(ctx context.Context) error {
		_, err := s.etcd.Write(ctx, "elsewhere", "")
		return err
	})

	began, before := time.Now(), s.proxy.Counts()
	time.Sleep(defaults.AuditInterval * 5 / 4 / speedup)
	after := s.proxy.Counts()
	rate := float64(after.Messages-before.Messages) / (speedup * time.Since(began)).Seconds()
	t.Logf("%.1f messages a second; from %+v to %+v", rate, before, after)
	expect.AtMost(t, "messages a second", rate, messagesPerSecond)

	// Saving messages must not leave a cache behind for good.
	stop()
	head := s.etcd.Revision()
	for _, store := range stores {
		awaitCached(t, store, head)
	}
	f.awaitAllReady()
}

// slowHeartbeat is so slow that a test would time out before an unused cache, which asks for
// progress every twelve heartbeats, had caught up by itself.
func slowHeartbeat(s *settings.Settings) { s.Heartbeat = testenv.Timeout / 10 }

func TestQuietWatchGetsFreshBookmarks(t *testing.T) {
	s := newScene(t)
	stream := s.open(slowHeartbeat, quickBookmarks).watchNow(t, testenv.Query{Bookmarks: true})
	head := s.etcd.WriteElsewhere(10)
	for deadline := time.Now().Add(testenv.Timeout / 2); ; {
		bookmark, err := stream.Next()
		expect.NoError(t, err)
		if testenv.Revision(bookmark.Pod) == head {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("still %v, when etcd is at revision %d", bookmark, head)
		}
	}
}

func TestQuietWatchOutlivesCompaction(t *testing.T) {
	s := newScene(t)
	s.pods.Config.CompactionInterval = time.Hour
	r := s.open(slowHeartbeat)
	stream := r.watchNow(t, testenv.Query{})

	head := s.etcd.WriteElsewhere(10)
	s.etcd.Compact(head)
	awaitCached(t, r.Store, head)
	s.proxy.CutWatches()
	stream.Expect(t, watch.Added, r.MustCreate(t, testenv.Pod("ns/a")))
	expect.Equal(t, "rebuilds", r.status().Rebuilds, 0)
}

func TestRestoreIsNoticedWhenNobodyReads(t *testing.T) {
	s := newScene(t)
	backup := s.etcd.Backup()
	s.etcd.WriteElsewhere(10)
	f := s.fleet()
	f.addWatchedCaches(20)
	s.etcd.Restore(backup, testenv.RestoreOptions{})
	for _, stream := range f.streams {
		expect.Contains(t, "the watcher's error", stream.ExpectError(t, http.StatusGone).Message, "restored")
	}
}

func TestWatchesFromTheFutureFloodEtcd(t *testing.T) {
	const watches, fewRequests = 5000, 100
	s := newScene(t)
	r := s.open(freshnessTimeout(time.Second))
	head, before := s.etcd.Revision(), s.proxy.Counts()
	streams := make([]testenv.Stream, watches)
	for i := range streams {
		streams[i] = r.MustWatch(t, testenv.From(head+1+int64(i)))
	}
	for _, stream := range streams {
		stream.ExpectError(t, http.StatusGatewayTimeout)
	}
	after := s.proxy.Counts()
	t.Logf("from %+v to %+v", before, after)
	expect.AtMost(t, "progress requests", after.ProgressRequests-before.ProgressRequests, fewRequests)
}

// overlap slows down pieces of work, and counts how many were under way at once.
type overlap struct {
	mu                  sync.Mutex
	active, peak, total int
}

func (o *overlap) dwell() {
	o.mu.Lock()
	o.active++
	o.total++
	o.peak = max(o.peak, o.active)
	o.mu.Unlock()
	time.Sleep(100 * time.Millisecond)
	o.mu.Lock()
	defer o.mu.Unlock()
	o.active--
}

func (o *overlap) counts() (peak, total int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.peak, o.total
}

func TestAllResourcesReadEtcdAtOnce(t *testing.T) {
	const resources, limit = 16, 4
	for name, c := range map[string]struct {
		audits         time.Duration
		cut, backfills bool
	}{
		"confirmations": {cut: true},
		"backfills":     {backfills: true},
		"all together":  {audits: 100 * time.Millisecond, cut: true, backfills: true},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			var work overlap
			s.proxy.InterceptRanges(func(_ context.Context, r *pb.RangeRequest, sent int) error {
				if keyScans(r, sent) && sent == 0 {
					work.dwell()
				}
				return nil
			})
			// Of a cache's watches, only a backfill asks for previous values.
			s.proxy.InterceptWatches(func(_ context.Context, r *pb.WatchCreateRequest) error {
				if r.PrevKv {
					work.dwell()
				}
				return nil
			})
			old := testenv.From(s.etcd.Revision())
			s.etcd.WriteElsewhere(1)
			f := s.fleet(patient, quickHeartbeat, crowsnest.Backfill, cacher.WithAuditInterval(c.audits))
			f.addWatchedCaches(resources)

			if c.cut {
				s.proxy.CutWatches()
			}
			var clients sync.WaitGroup
			defer clients.Wait()
			if c.backfills {
				for _, store := range f.stores {
					clients.Go(func() {
						if err := expectFirstChange(t.Context(), store, old, testenv.Pod("ns/a")); err != nil {
							t.Errorf("resuming on %s: %v", store.Resource.Prefix, err)
						}
					})
				}
			}
			f.expectDelivery("ns/a")
			clients.Wait()
			f.awaitAllReady()

			peak, total := work.counts()
			expect.AtMost(t, "audits, confirmations and backfills at once", peak, limit)
			if total < resources {
				t.Errorf("there were only %d for %d resources", total, resources)
			}
		})
	}
}

// expectFirstChange opens a watch, and checks that it begins with an object's creation.
func expectFirstChange(ctx context.Context, store *testenv.Store, q testenv.Query, pod *example.Pod) error {
	stream, err := store.WatchPods(ctx, q)
	if err != nil {
		return err
	}
	defer stream.Stop()
	event, err := stream.NextChange()
	if err == nil && (event.Type != watch.Added || testenv.ID(event.Pod) != testenv.ID(pod)) {
		err = fmt.Errorf("got %v, want %s added", event, testenv.ID(pod))
	}
	return err
}
