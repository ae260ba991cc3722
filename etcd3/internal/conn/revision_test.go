package conn

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/crowsnest/crowsnest/internal/feed"
)

// scriptedKV hands each Get to the test, which answers it when it likes, or denies it by closing the channel.
type scriptedKV struct {
	clientv3.KV
	reads chan chan *etcdserverpb.ResponseHeader
}

func (kv scriptedKV) Get(ctx context.Context, _ string, _ ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	answer := make(chan *etcdserverpb.ResponseHeader, 1)
	kv.reads <- answer
	select {
	case header, ok := <-answer:
		if !ok {
			return nil, errors.New("permission denied")
		}
		return &clientv3.GetResponse{Header: header}, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func newScriptedReader() (*revisionReader, scriptedKV) {
	kv := scriptedKV{reads: make(chan chan *etcdserverpb.ResponseHeader, 10)}
	return newRevisionReader(kv, newDialectState()), kv
}

func ask(ctx context.Context, r *revisionReader) <-chan int64 {
	result := make(chan int64, 1)
	go func() {
		revision, _ := r.current(ctx, "key")
		result <- revision
	}()
	synctest.Wait()
	return result
}

func TestCallersShareOnlyAReadSentAfterTheyArrived(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, kv := newScriptedReader()
		first, second, third := ask(t.Context(), r), ask(t.Context(), r), ask(t.Context(), r)
		<-kv.reads <- &etcdserverpb.ResponseHeader{ClusterId: 1, Revision: 5}
		<-kv.reads <- &etcdserverpb.ResponseHeader{ClusterId: 1, Revision: 6}
		if got := [...]int64{<-first, <-second, <-third}; got != [...]int64{5, 6, 6} {
			t.Errorf("got %v", got)
		}
	})
}

func TestAHungOrAbandonedReadHoldsUpNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, kv := newScriptedReader()
		impatient, cancel := context.WithCancel(t.Context())
		ask(t.Context(), r)
		ask(impatient, r)
		patient := ask(t.Context(), r)
		time.Sleep(2 * maxReadQueueing)
		<-kv.reads
		<-kv.reads
		cancel()
		<-kv.reads <- &etcdserverpb.ResponseHeader{ClusterId: 1, Revision: 7}
		if got := <-patient; got != 7 {
			t.Errorf("got %d", got)
		}
	})
}

func TestWhatEndsATimeline(t *testing.T) {
	for name, c := range map[string]struct {
		cluster  uint64
		revision int64
		restored bool
	}{
		"the same revision":                   {1, 10, false},
		"behind an event that came meanwhile": {1, 11, false},
		"a lower revision":                    {1, 9, true},
		"another cluster":                     {2, 99, true},
	} {
		synctest.Test(t, func(t *testing.T) {
			r, kv := newScriptedReader()
			line := r.timeline()
			line.checkCluster(&etcdserverpb.ResponseHeader{ClusterId: 1})
			line.Saw(10)
			result := ask(t.Context(), r)
			line.Saw(20)
			<-kv.reads <- &etcdserverpb.ResponseHeader{ClusterId: c.cluster, Revision: c.revision}
			<-result
			if errors.Is(line.Err(), feed.ErrRestored) != c.restored || (r.timeline() != line) != c.restored {
				t.Errorf("%s: %v", name, line.Err())
			}
		})
	}
}

func TestOneCallersFailureReachesNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, kv := newScriptedReader()
		first, denied, allowed := ask(t.Context(), r), ask(t.Context(), r), ask(t.Context(), r)
		<-kv.reads <- &etcdserverpb.ResponseHeader{ClusterId: 1, Revision: 5}
		close(<-kv.reads)
		<-kv.reads <- &etcdserverpb.ResponseHeader{ClusterId: 1, Revision: 6}
		if got := [...]int64{<-first, <-denied, <-allowed}; got != [...]int64{5, 0, 6} {
			t.Errorf("got %v", got)
		}
	})
}
