package etcd3

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/crowsnest/crowsnest/internal/pause"
)

var (
	// ErrCompacted means that etcd no longer has a revision that was needed.
	ErrCompacted = rpctypes.ErrCompacted
	// ErrOutOfOrder means that etcd sent a change after declaring its revision complete.
	ErrOutOfOrder = errors.New("etcd sent a change out of order")
)

const (
	minResumeDelay = 20 * time.Millisecond
	maxResumeDelay = 2 * time.Second
	// maxSilence is how long a stream that used to answer progress requests may ignore them.
	maxSilence = 30 * time.Second
)

// follower watches one range on a gRPC stream of its own, and resumes it when it breaks.
//
// It goes below clientv3's Watcher for three reasons. That one buffers without bound for a slow
// reader, where a bare stream pushes back. It resumes silently, even on a restored cluster. And
// it shares streams, on which one lagging watch silences progress for all.
type follower struct {
	cluster *cluster
	line    *timeline
	keys    keyRange
	// previous asks for each event's previous value, notify for etcd's periodic progress.
	previous, notify bool
	// onBreak and onResume, if set, bracket the time without a stream.
	onBreak  func(error)
	onResume func()

	sendMu sync.Mutex // serializes Send
	mu     sync.Mutex // guards the fields below
	stream etcdserverpb.Watch_WatchClient
	hangUp context.CancelFunc
	// answers is set once the stream has sent progress; askedAt is the first request since its last message.
	answers bool
	askedAt time.Time
}

// deliverFunc gets one or more whole revisions, the last of which is revision. With no events,
// it learns that nothing has changed up to there.
type deliverFunc func(events []*mvccpb.Event, revision int64) error

// brokenError is a failure of the stream, as opposed to one that a new stream would meet again.
type brokenError struct{ error }

// run delivers every change after the revision, until that is impossible or ctx ends.
func (f *follower) run(ctx context.Context, after int64, deliver deliverFunc) error {
	ctx, cancel := f.line.bind(ctx)
	defer cancel()
	retry := pause.Backoff{Min: minResumeDelay, Max: maxResumeDelay}
	for resuming := false; ; resuming = true {
		opened := time.Now()
		err := f.follow(ctx, &after, resuming, deliver)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		broken, ok := err.(brokenError)
		if !ok {
			return err
		}
		if f.onBreak != nil {
			f.onBreak(broken.error)
		}
		if time.Since(opened) > maxResumeDelay {
			retry.Reset()
		}
		if !retry.Wait(ctx) {
			return context.Cause(ctx)
		}
	}
}

// follow reads one stream to its end, moving after as it goes.
func (f *follower) follow(ctx context.Context, after *int64, resuming bool, deliver deliverFunc) error {
	// Without RequireLeader, a member cut off from the others would keep the stream open and silent.
	ctx, hangUp := context.WithCancel(clientv3.WithRequireLeader(ctx))
	defer hangUp()
	stream, err := f.open(ctx, *after, resuming)
	if err != nil {
		return brokenError{err}
	}
	defer f.attach(nil, nil)

	var events []*mvccpb.Event
	for {
		resp, err := stream.Recv()
		if err != nil {
			return brokenError{rpctypes.Error(err)}
		}
		f.line.checkCluster(resp.Header)
		if err := f.line.err(); err != nil {
			return err
		}
		progress := !resp.Created && !resp.Canceled && len(resp.Events) == 0
		f.heard(progress)
		switch {
		case resp.CompactRevision != 0:
			return compactedError{resp.CompactRevision}
		case resp.Canceled:
			return fmt.Errorf("etcd cancelled the watch: %s", resp.CancelReason)
		case resp.Created:
			f.attach(stream, hangUp)
			if resuming && f.onResume != nil {
				f.onResume()
			}
		case progress:
			if revision := resp.Header.GetRevision(); revision >= *after && len(events) == 0 && f.cluster.versions.safe.Load() {
				err = f.advance(after, nil, revision, deliver)
			}
		default:
			// The header's revision is etcd's latest, not this batch's.
			if events = append(events, resp.Events...); !resp.Fragment {
				err = f.advance(after, events, events[len(events)-1].Kv.ModRevision, deliver)
				events = nil
			}
		}
		if err != nil {
			return err
		}
	}
}

func (f *follower) open(ctx context.Context, after int64, resuming bool) (etcdserverpb.Watch_WatchClient, error) {
	if resuming {
		// A restored etcd would take our revision for a future one, and wait for it in silence.
		if _, err := f.cluster.revisions.current(ctx, f.keys.start); err != nil {
			return nil, err
		}
		if err := f.line.err(); err != nil {
			return nil, err
		}
	}
	stream, err := etcdserverpb.NewWatchClient(f.cluster.streams.ActiveConnection()).
		Watch(ctx, grpc.WaitForReady(true), grpc.MaxCallRecvMsgSize(math.MaxInt32))
	if err != nil {
		return nil, err
	}
	return stream, stream.Send(&etcdserverpb.WatchRequest{RequestUnion: &etcdserverpb.WatchRequest_CreateRequest{
		CreateRequest: &etcdserverpb.WatchCreateRequest{
			Key:            []byte(f.keys.start),
			RangeEnd:       []byte(f.keys.end),
			StartRevision:  min(after, math.MaxInt64-1) + 1,
			PrevKv:         f.previous,
			ProgressNotify: f.notify,
			Fragment:       true,
		},
	}})
}

func (f *follower) advance(after *int64, events []*mvccpb.Event, revision int64, deliver deliverFunc) error {
	earliest := *after + 1
	for _, event := range events {
		if event.Kv.ModRevision < earliest {
			return fmt.Errorf("%w: %s at revision %d, when %d or later was due", ErrOutOfOrder, event.Kv.Key, event.Kv.ModRevision, earliest)
		}
		earliest = event.Kv.ModRevision
	}
	*after = revision
	f.line.saw(revision)
	return deliver(events, revision)
}

func (f *follower) attach(stream etcdserverpb.Watch_WatchClient, hangUp context.CancelFunc) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.stream, f.hangUp, f.answers, f.askedAt = stream, hangUp, false, time.Time{}
}

func (f *follower) heard(progress bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.answers = f.answers || progress
	f.askedAt = time.Time{}
}

// requestProgress asks etcd how far the stream has come. etcd drops such requests freely, so
// whoever needs the answer repeats the call.
func (f *follower) requestProgress() {
	f.mu.Lock()
	stream := f.stream
	if f.askedAt.IsZero() {
		f.askedAt = time.Now()
	} else if f.answers && time.Since(f.askedAt) > maxSilence {
		f.hangUp()
	}
	f.mu.Unlock()
	if stream == nil {
		return
	}
	f.sendMu.Lock()
	defer f.sendMu.Unlock()
	// If this fails, so does Recv, which resumes the stream.
	_ = stream.Send(&etcdserverpb.WatchRequest{RequestUnion: &etcdserverpb.WatchRequest_ProgressRequest{
		ProgressRequest: &etcdserverpb.WatchProgressRequest{},
	}})
}

// compactedError is ErrCompacted with the oldest revision that etcd still has.
type compactedError struct{ oldest int64 }

func (e compactedError) Error() string {
	return fmt.Sprintf("etcd is compacted up to revision %d", e.oldest)
}
func (e compactedError) Unwrap() error { return ErrCompacted }
