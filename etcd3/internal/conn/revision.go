package conn

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/crowsnest/crowsnest/internal/feed"
)

// maxReadQueueing is how long a read of the revision waits for the one before it. The limit
// keeps a request that hangs on a lost member from holding up all the others.
const maxReadQueueing = 10 * time.Millisecond

// revisionReader reads etcd's current revision on behalf of all of a cluster's stores, and
// owns the current timeline.
//
// Callers share a read only if it is sent after they arrive, which keeps it linearizable for
// each of them. While one read is in flight, newcomers therefore gather in the next. They share
// only success: a read may fail for its caller's key or context, so the others then ask alone.
type revisionReader struct {
	kv      clientv3.KV
	dialect *dialectState

	mu     sync.Mutex // guards the fields below
	sent   *revisionRead
	next   *revisionRead
	latest *Timeline
}

// revisionRead is run by the caller who made it. The results are set when done closes.
type revisionRead struct {
	done     chan struct{}
	revision int64
	err      error
}

func newRevisionReader(kv clientv3.KV, dialect *dialectState) *revisionReader {
	return &revisionReader{kv: kv, dialect: dialect}
}

// timeline returns the timeline that revisions read from now on belong to.
func (r *revisionReader) timeline() *Timeline {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.latest == nil || r.latest.Err() != nil {
		r.latest = &Timeline{Timeline: feed.NewTimeline()}
	}
	return r.latest
}

func (r *revisionReader) current(ctx context.Context, key string) (int64, error) {
	r.mu.Lock()
	read, previous := r.next, r.sent
	if read == nil {
		read = &revisionRead{done: make(chan struct{})}
		r.next = read
		r.mu.Unlock()
		r.run(ctx, key, read, previous)
		return read.revision, read.err
	}
	r.mu.Unlock()
	select {
	case <-ctx.Done():
		return 0, ctx.Err()
	case <-read.done:
		if read.err != nil {
			return r.read(ctx, key)
		}
		return read.revision, nil
	}
}

func (r *revisionReader) run(ctx context.Context, key string, read, previous *revisionRead) {
	if previous != nil {
		timer := time.NewTimer(maxReadQueueing)
		select {
		case <-previous.done:
		case <-timer.C:
		}
		timer.Stop()
	}
	r.mu.Lock()
	r.next, r.sent = nil, read
	r.mu.Unlock()

	read.revision, read.err = r.read(ctx, key)

	r.mu.Lock()
	if r.sent == read {
		r.sent = nil
	}
	r.mu.Unlock()
	close(read.done)
}

func (r *revisionReader) read(ctx context.Context, key string) (int64, error) {
	latest := r.timeline()
	floor := latest.Highest()
	options := []clientv3.OpOption{clientv3.WithCountOnly()}
	dialect := r.dialect.get()
	if dialect.Kine && !dialect.confirmedRecent() {
		// Older kine answers for an absent key from a counter that lags, and for a range from its
		// database. No name sorts before the exclamation mark, so the range is as good as empty.
		// A recent kine is asked for the key, as that also makes it look for other nodes' writes.
		options = append(options, clientv3.WithRange(key+"!"))
	}
	resp, err := r.kv.Get(ctx, key, options...)
	if err != nil {
		return 0, err
	}
	if !dialect.Kine && r.dialect.get().Kine {
		return r.read(ctx, key)
	}
	if resp.Header.GetRevision() <= 0 {
		return 0, errors.New("etcd answered without a revision")
	}
	latest.checkCluster(resp.Header)
	latest.CheckRead(resp.Header.Revision, floor)
	return resp.Header.Revision, nil
}

// Timeline is one unbroken history of one cluster.
type Timeline struct {
	*feed.Timeline
	clusterID atomic.Uint64
}

// checkCluster ends the timeline if the header is another cluster's.
func (t *Timeline) checkCluster(header *etcdserverpb.ResponseHeader) {
	if id := header.GetClusterId(); id != 0 && !t.clusterID.CompareAndSwap(0, id) && t.clusterID.Load() != id {
		t.End(fmt.Sprintf("the cluster ID changed from %x to %x", t.clusterID.Load(), id))
	}
}
