package conn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/crowsnest/crowsnest/internal/feed"
	"github.com/crowsnest/crowsnest/internal/pause"
)

const (
	minResumeDelay = 20 * time.Millisecond
	maxResumeDelay = 2 * time.Second
	// These bound the largest response that is taken in one piece. The lower holds the deletion of
	// about 80,000 keys.
	minWholeResponse = 8 << 20
	maxWholeResponse = 64 << 20
)

// WholeResponseFor returns that size for a memory budget. etcd measures a fragment again for each
// event that it adds, which takes it half a minute for a bulk deletion. So fragments are only for
// the backlogs of large values that would not fit otherwise.
func WholeResponseFor(budget int64) int {
	return int(min(max(budget/8, minWholeResponse), maxWholeResponse))
}

// errBacklogRead ends a stream with fragments once it has caught up.
var errBacklogRead = errors.New("a large backlog has been read")

// Watch watches one range on a gRPC stream of its own, and resumes it when it breaks.
//
// It goes below clientv3's Watcher for three reasons. That one buffers without bound for a slow
// reader, where a bare stream pushes back. It resumes silently, even on a restored cluster. And
// it shares streams, on which one lagging watch silences progress for all.
type Watch struct {
	Cluster  *Cluster
	Timeline *Timeline
	Keys     Range
	// Previous asks for each event's previous value.
	Previous bool
	// WholeResponse is the largest response that is taken in one piece. Zero means maxWholeResponse.
	WholeResponse int
	// OnOpen, if set, is called each time that etcd has confirmed the watch. OnBreak is called after
	// each failed stream, with the time since one last stood. An error from either ends Run.
	OnOpen  func(resumed bool) error
	OnBreak func(cause error, down time.Duration) error

	progress progressRequests

	// These belong to Run.
	after       int64
	fragments   bool
	confirmedAs confirmation // by this stream's node, whatever the others are
	lastUpAt    time.Time
}

// DeliverFunc gets one or more whole revisions, the last of which is revision. With no events,
// it learns that nothing has changed up to there.
type DeliverFunc func(events []*mvccpb.Event, revision int64) error

// brokenError is a failure of the stream, as opposed to one that a new stream would meet again.
type brokenError struct{ error }

// Run delivers every change after the revision, until that is impossible or ctx ends.
func (w *Watch) Run(ctx context.Context, after int64, deliver DeliverFunc) error {
	ctx, cancel := w.Timeline.Bind(ctx)
	defer cancel()
	w.after, w.lastUpAt = after, time.Now()
	retry := pause.Backoff{Min: minResumeDelay, Max: maxResumeDelay}
	for resuming := false; ; resuming = true {
		opened := time.Now()
		err := w.stream(ctx, resuming, deliver)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		broken, ok := err.(brokenError)
		if !ok {
			return err
		}
		if w.OnBreak != nil {
			if err := w.OnBreak(broken.error, time.Since(w.lastUpAt)); err != nil {
				return err
			}
		}
		// Only a stream that has caught up, or that got a response too large, changes the framing.
		if broken.error == errBacklogRead || codeOf(broken.error) == codes.ResourceExhausted {
			w.fragments = broken.error != errBacklogRead
		}
		if time.Since(opened) > maxResumeDelay {
			retry.Reset()
		}
		if !retry.Wait(ctx) {
			return context.Cause(ctx)
		}
	}
}

// RequestProgress asks how far the watch has come. etcd drops such requests freely.
func (w *Watch) RequestProgress() { w.progress.request() }

// stream opens one stream and reads it to its end.
func (w *Watch) stream(ctx context.Context, resuming bool, deliver DeliverFunc) error {
	// Without RequireLeader, a member cut off from the others would keep the stream open and silent.
	dog := newWatchdog(clientv3.WithRequireLeader(ctx), w.Cluster.Timeout)
	defer dog.stop()
	stream, err := w.open(dog.ctx, resuming)
	if err != nil {
		return brokenError{dog.explain(rpctypes.Error(err))}
	}
	var confirmed bool
	defer func() {
		w.progress.attach(nil, nil)
		if confirmed {
			w.lastUpAt = time.Now()
		}
	}()

	var revisions assembler
	for {
		resp, err := stream.Recv()
		if err != nil {
			return brokenError{dog.explain(rpctypes.Error(err))}
		}
		w.Timeline.checkCluster(resp.Header)
		if err := w.Timeline.Err(); err != nil {
			return err
		}
		switch {
		case resp.CompactRevision != 0:
			return CompactedError{resp.CompactRevision}
		case resp.Canceled && resp.Created:
			return fmt.Errorf("etcd refused to watch %s: %s", w.Keys.Start, resp.CancelReason)
		case resp.Canceled:
			// This is how kine drops a slow reader.
			return brokenError{fmt.Errorf("etcd cancelled the watch, with the reason %q", resp.CancelReason)}
		case resp.Created:
			dog.answered()
			confirmed = true
			w.confirmedAs = w.Cluster.dialect.noteConfirmation(ctx, resp.Header)
			w.progress.attach(stream, func() { dog.cancel(timeoutError(progressTimeout)) })
			if w.OnOpen != nil {
				err = w.OnOpen(resuming)
			}
		default:
			err = w.receive(resp, &revisions, deliver)
		}
		if err != nil {
			return err
		}
	}
}

func (w *Watch) open(ctx context.Context, resuming bool) (etcdserverpb.Watch_WatchClient, error) {
	if resuming {
		// A restored etcd would take our revision for a future one, and wait for it in silence.
		if _, err := w.Cluster.revisions.current(ctx, w.Keys.Start); err != nil {
			return nil, err
		}
		if err := w.Timeline.Err(); err != nil {
			return nil, err
		}
	}
	largest := cmp.Or(w.WholeResponse, maxWholeResponse)
	if w.fragments {
		largest = math.MaxInt32
	}
	// A first attempt does not wait out a lost connection, behind which a restore could hide.
	stream, err := etcdserverpb.NewWatchClient(w.Cluster.Streams.ActiveConnection()).
		Watch(ctx, grpc.WaitForReady(resuming), grpc.MaxCallRecvMsgSize(largest))
	if err != nil {
		return nil, err
	}
	// If this fails, Recv says why.
	_ = stream.Send(&etcdserverpb.WatchRequest{RequestUnion: &etcdserverpb.WatchRequest_CreateRequest{
		CreateRequest: &etcdserverpb.WatchCreateRequest{
			Key:           []byte(w.Keys.Start),
			RangeEnd:      []byte(w.Keys.End),
			StartRevision: min(w.after, math.MaxInt64-1) + 1,
			PrevKv:        w.Previous,
			Fragment:      w.fragments,
			// kine answers progress requests only on watches that ask for periodic progress too.
			ProgressNotify: true,
		},
	}})
	return stream, nil
}

// receive handles events or progress.
func (w *Watch) receive(resp *etcdserverpb.WatchResponse, revisions *assembler, deliver DeliverFunc) (err error) {
	caughtUp := !resp.Fragment && !revisions.midway()
	if len(resp.Events) > 0 {
		w.progress.noteResponse(false)
		// The header's revision is etcd's latest, not this response's.
		if events := revisions.add(resp.Events, resp.Fragment); len(events) > 0 {
			err = w.advance(events, events[len(events)-1].Kv.ModRevision, deliver)
		}
	} else {
		revision := resp.Header.GetRevision()
		// A member that is stuck answers too, but always with the same old revision.
		if revision > w.after || revision >= w.Timeline.Highest() {
			w.progress.noteResponse(true)
		}
		trusted := w.confirmedAs == withRevision && w.Cluster.Dialect().trusts(resp.WatchId != clientv3.InvalidWatchID)
		if revision >= w.after && caughtUp && trusted {
			err = w.advance(nil, revision, deliver)
		}
	}
	if err == nil && w.fragments && caughtUp {
		return brokenError{errBacklogRead}
	}
	return err
}

func (w *Watch) advance(events []*mvccpb.Event, revision int64, deliver DeliverFunc) error {
	earliest := w.after + 1
	for _, event := range events {
		if event.Kv.ModRevision < earliest {
			return fmt.Errorf("%w: %s at revision %d, when %d or later was due", feed.ErrOutOfOrder, event.Kv.Key, event.Kv.ModRevision, earliest)
		}
		earliest = event.Kv.ModRevision
	}
	w.after = revision
	w.Timeline.Saw(revision)
	return deliver(events, revision)
}

// assembler makes whole revisions out of fragments, holding back no more than the last.
type assembler struct{ held []*mvccpb.Event }

func (a *assembler) midway() bool { return len(a.held) > 0 }

// add returns the events whose revisions are now complete. more says that a fragment follows.
func (a *assembler) add(events []*mvccpb.Event, more bool) (whole []*mvccpb.Event) {
	if a.midway() {
		events = append(a.held, events...)
	}
	end := len(events)
	if more {
		last := events[end-1].Kv.ModRevision
		end = slices.IndexFunc(events, func(e *mvccpb.Event) bool { return e.Kv.ModRevision == last })
	}
	a.held = append([]*mvccpb.Event(nil), events[end:]...)
	return events[:end]
}

// CompactedError is feed.ErrCompacted with the oldest revision that etcd still has.
type CompactedError struct{ Oldest int64 }

func (e CompactedError) Error() string {
	return fmt.Sprintf("etcd is compacted up to revision %d", e.Oldest)
}
func (e CompactedError) Unwrap() error { return feed.ErrCompacted }

// progressTimeout is how long a stream may ignore progress requests, on an etcd that used to answer them.
const progressTimeout = 30 * time.Second

// progressRequests asks etcd how far one watch has come, on whichever stream carries it. etcd
// drops such requests freely, so whoever needs the answer repeats the call.
type progressRequests struct {
	mu     sync.Mutex // guards the fields below
	stream etcdserverpb.Watch_WatchClient
	hangUp func()
	// answers is set once any stream has sent progress; unansweredSince is the first request since the last message.
	answers         bool
	unansweredSince time.Time
	// sending is set during a Send, of which gRPC allows one at a time. Another request is then dropped.
	sending bool
}

// attach takes nil while there is no stream.
func (p *progressRequests) attach(stream etcdserverpb.Watch_WatchClient, hangUp func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stream, p.hangUp, p.unansweredSince = stream, hangUp, time.Time{}
}

func (p *progressRequests) noteResponse(progress bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.answers = p.answers || progress
	p.unansweredSince = time.Time{}
}

func (p *progressRequests) request() {
	p.mu.Lock()
	defer p.mu.Unlock()
	stream := p.stream
	if p.unansweredSince.IsZero() {
		p.unansweredSince = time.Now()
	} else if stream != nil && p.answers && time.Since(p.unansweredSince) > progressTimeout {
		p.hangUp()
	}
	if stream == nil || p.sending {
		return
	}
	p.sending = true
	p.mu.Unlock()
	// If this fails, so does Recv, which resumes the stream.
	_ = stream.Send(&etcdserverpb.WatchRequest{RequestUnion: &etcdserverpb.WatchRequest_ProgressRequest{ProgressRequest: &etcdserverpb.WatchProgressRequest{}}})
	p.mu.Lock()
	p.sending = false
}
