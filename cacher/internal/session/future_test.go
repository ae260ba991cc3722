package session

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/internal/expect"
)

type recordedWatch struct {
	opened time.Time
	lasted time.Duration
	err    error
}

func (w *recordedWatch) Done() <-chan struct{} { return nil }
func (w *recordedWatch) Fail(err error)        { w.err, w.lasted = err, time.Since(w.opened) }

func TestFutureWatchesShareTheirReadsOfEtcd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const cached, current, patience = 100, 1000, 3 * time.Second
		reads := 0
		ctx, stop := context.WithCancel(t.Context())
		f := newFutureWatches(ctx, patience, func() int64 { return cached }, func(context.Context) (int64, error) {
			if reads++; reads == 1 {
				return 0, errFault
			}
			return current, nil
		})
		watches := make([]recordedWatch, 5000)
		for revision := range watches {
			watches[revision].opened = time.Now()
			f.check(&watches[revision], int64(revision))
			time.Sleep(time.Millisecond)
		}
		time.Sleep(time.Minute)
		stop()
		f.watches.Wait()

		for revision, w := range watches {
			if storage.IsTooLargeResourceVersion(w.err) != (revision > current) || w.err != nil && (w.lasted < patience || w.lasted > patience+2*futureSpacing) {
				t.Fatalf("the watch from %d got %v after %v", revision, w.err, w.lasted)
			}
		}
		expect.AtMost(t, "reads", reads, int(5*time.Second/futureSpacing)+2)
	})
}
