package watchcache

import (
	"errors"
	"io"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/internal/memory"
)

// readInitial encodes n initial events, and returns each Write and each error.
func readInitial(w *Watcher, n int, id runtime.Identifier, encode func(runtime.Object, io.Writer) error) (got writes) {
	defer w.Stop()
	for range n {
		if err := (<-w.ResultChan()).Object.(runtime.CacheableObject).CacheEncode(id, encode, &got); err != nil {
			got = append(got, err.Error())
		}
	}
	return got
}

func TestInitialFramesAreEncodedOnceAndKeptCompressed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const n = 300
		f, e := start(t, testConfig(), n), &encoder{}
		var want []string
		for _, entry := range f.all() {
			want = append(want, strings.TrimSpace(describeThing("", entry.Object().(*thing))))
		}
		var watchers []*Watcher
		for range 4 {
			watchers = append(watchers, f.watch(WatchRequest{Initial: true}))
		}
		var clients sync.WaitGroup
		for _, w := range watchers {
			clients.Go(func() { expect(t, readInitial(w, n, "json", e.encode), want...) })
		}
		clients.Wait()
		if stats := f.Stats(); e.calls.Load() != n || stats.Memory[memory.Frames] != 0 || stats.Memory[memory.Shared] == 0 || stats.Memory[memory.Shared] > n*900/5 {
			t.Errorf("%d encodes; %+v", e.calls.Load(), stats)
		}
		time.Sleep(time.Minute)
		if held := f.held(memory.Shared); held != 0 {
			t.Errorf("%d bytes of idle frames remain", held)
		}
	})
}

func TestAnInitialEventFailsOnlyForItself(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		got := readInitial(start(t, testConfig(), 3).watch(WatchRequest{Initial: true}), 3, "json", func(obj runtime.Object, w io.Writer) error {
			name := obj.(*thing).Name
			if name == "0001" {
				return errors.New("refused")
			}
			_, err := io.WriteString(w, name)
			return err
		})
		expect(t, got, "0000", "refused", "0002")
	})
}
