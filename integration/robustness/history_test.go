package robustness

import (
	"context"
	"errors"
	"fmt"
	"path"
	"strconv"
	"strings"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/status"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/testing/correctness"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
)

// history is all that one round recorded.
type history struct {
	// ledger begins before start, the revision at which the round began, as reads may be stale.
	ledger ledger
	start  int64
	// compacted is the highest revision that etcd was asked to compact.
	compacted  int64
	operations []*operation
	// unknown are the writes that may or may not have happened, the previous round's included.
	unknown []*operation
	streams []*stream
	// memory is that of each Crowsnest replica while its stuck clients were furthest behind.
	memory []cacher.MemoryStatus
	// final holds each replica's list of everything, after the last write.
	final []*example.PodList
}

// operation is one read or write, and the answer to it.
type operation struct {
	replica   string
	request   correctness.Request
	response  correctness.Response
	call, end int64
	// stamp is in the Pod that the operation writes, and in no other operation's.
	stamp string
}

func (o *operation) String() string {
	return fmt.Sprintf("%s on %s", o.request.Describe(o.response), o.replica)
}

func (o *operation) isRead() bool {
	return o.request.Op == correctness.OpGet || o.request.Op == correctness.OpList
}

// unanswered reports whether an error says nothing of the data. A write that got one may have
// happened, or may yet. The model judges every other error.
func unanswered(err error) bool {
	if err == nil {
		return false
	}
	_, fromGRPC := status.FromError(err)
	return fromGRPC || errors.As(err, &rpctypes.EtcdError{}) || apierrors.IsTooManyRequests(err) ||
		errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled)
}

// pace is how a client reads its watch.
type pace int

const (
	prompt pace = iota
	slow
	// stuck reads nothing until every other watch of the round has finished.
	stuck
)

// ending is why the record of a watch ends.
type ending int

const (
	left     ending = iota // the client went away
	finished               // it read up to the round's last writes
	failed                 // the server sent an error
	shutDown               // the server closed it while shutting down
	closed                 // the server closed it for no visible reason
	stalled                // the round's last writes never came
)

// stream is one watch, and what came on it.
type stream struct {
	replica string
	stock   bool
	query   testenv.Query
	pace    pace
	// resumed marks the continuation of a watch on the other replica.
	resumed bool
	// floor is a revision that etcd had reached before the request.
	floor  int64
	events []testenv.Event
	ending ending
	err    error // set if it failed
	// backlog is the most events that ever waited in the channel, and filled whether it was full.
	backlog int
	filled  bool

	sequel func() (*sequel, error) // see sequelOf
}

func (s *stream) String() string {
	q, initial := s.query, "unset"
	if q.InitialEvents != nil {
		initial = strconv.FormatBool(*q.InitialEvents)
	}
	return fmt.Sprintf("watch of %s on %s (labels %.80q, fields %q, version %q, initial events %s, bookmarks %t)",
		keyOf(q), s.replica, q.Labels, q.Fields, q.RV, initial, q.Bookmarks)
}

func (s *stream) requested() int64 {
	revision, _ := strconv.ParseInt(s.query.RV, 10, 64) // "" counts as 0
	return revision
}

func (s *stream) wantsSnapshot() bool {
	if s.query.InitialEvents != nil {
		return *s.query.InitialEvents
	}
	return s.requested() == 0
}

func (s *stream) isWatchList() bool {
	return s.query.InitialEvents != nil && *s.query.InitialEvents && s.query.Bookmarks
}

// mayEndAnywhere is false if the client was led to think that it could resume from its last event.
func (s *stream) mayEndAnywhere() bool { return s.stock || s.ending != shutDown && s.ending != closed }

func isBookmark(e testenv.Event) bool { return e.Type == watch.Bookmark }

func keyOf(q testenv.Query) string {
	if q.Namespace == "" {
		return resourcePrefix
	}
	return path.Join(resourcePrefix, q.Namespace, q.Name)
}

// predicateOf panics on a malformed selector; the test's are constants.
func predicateOf(q testenv.Query) storage.SelectionPredicate {
	label, err := labels.Parse(q.Labels)
	if err != nil {
		panic(err)
	}
	return storage.SelectionPredicate{
		Label: label, Field: fields.ParseSelectorOrDie(q.Fields), GetAttrs: testenv.PodAttrs,
		Limit: q.Limit, Continue: q.Continue,
	}
}

// selects returns the test for a Pod, possibly nil, being in the query's answer.
func selects(q testenv.Query) func(*example.Pod) bool {
	predicate := predicateOf(q)
	return func(pod *example.Pod) bool {
		return pod != nil && (q.Namespace == "" || q.Namespace == pod.Namespace) && (q.Name == "" || q.Name == pod.Name) &&
			predicate.Label.Matches(labels.Set(pod.Labels)) && predicate.Field.Matches(fields.Set{"spec.nodeName": pod.Spec.NodeName})
	}
}

func idOf(key string) string { return strings.TrimPrefix(key, resourcePrefix) }
