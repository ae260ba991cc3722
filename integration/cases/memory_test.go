package cases

import (
	"context"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/apiserver/pkg/apis/example"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// The backlog is five times the budget, and etcd would send it as one response.
func TestALargeBacklogIsReadWithinTheBudget(t *testing.T) {
	const budget, writes, size = 16 << 20, 160, 512 << 10
	write := func(s *scene) (last int64) {
		for range writes {
			last = s.etcd.Seed(s.pods, []*example.Pod{incompressible("ns/a", size)})
		}
		return last
	}
	watchIncoming := func(t *testing.T, r replica) {
		var peak atomic.Int64
		testenv.Repeat(t, time.Millisecond, func(context.Context) error {
			peak.Store(max(peak.Load(), r.status().Memory.Incoming))
			return nil
		})
		t.Cleanup(func() { expect.AtMost(t, "most bytes on their way in", peak.Load(), budget/2) })
	}

	t.Run("by a backfill", func(t *testing.T) {
		s := newSoloScene(t)
		last := write(s)
		r := s.open(cacher.WithMemoryBudget(budget), patient, crowsnest.Backfill)
		watchIncoming(t, r)
		expect.NoError(t, expectEveryRevision(r.MustWatch(t, testenv.From(last-2)), last-1, last))
		r.MustWatch(t, testenv.From(last-writes/2)).ExpectError(t, http.StatusGone)
	})
	t.Run("after a broken stream", func(t *testing.T) {
		s := newSoloScene(t)
		decoding := s.transform()
		r := s.open(cacher.WithMemoryBudget(budget), patient)
		watchIncoming(t, r)
		first, stream := s.etcd.Revision()+1, r.watchNow(t, testenv.Query{})
		// History has room for about twenty of these events, so the cache must not run ahead of the test.
		var read atomic.Int64
		read.Store(first - 1)
		decoding.BeforeRead(func(string) error {
			for read.Load() < r.status().Revision && t.Context().Err() == nil {
				time.Sleep(time.Millisecond)
			}
			return nil
		})
		release := s.proxy.HoldNewWatches()
		s.proxy.CutWatches()
		last := write(s)
		release()
		for revision := first; revision <= last; revision++ {
			expect.NoError(t, expectEveryRevision(stream, revision, revision))
			read.Store(revision)
		}
		expect.AtMost(t, "bytes under the budget", budgeted(r.status().Memory), budget*5/4)
	})
}
