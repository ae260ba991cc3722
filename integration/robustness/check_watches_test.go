package robustness

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync"

	"github.com/google/go-cmp/cmp"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"

	"github.com/crowsnest/crowsnest/integration/testenv"
)

// maxBacklog is the documented bound on the events that wait for one client.
const maxBacklog = 128

var checkers = []struct {
	guarantee string
	check     func(*history) error
}{
	{"consistent start", checkConsistentStart},
	{"ordered, unique, complete", checkOrderedUniqueComplete},
	{"whole revisions", checkWholeRevisions},
	{"honest bookmarks", checkHonestBookmarks},
	{"linearizable reads", checkLinearizableReads},
	{"isolation", checkIsolation},
	{"same data", checkSameData},
}

// checkConsistentStart demands that initial events are etcd's content at one revision, no older
// than the request allows, and that exactly one bookmark closes those of a watch-list.
func checkConsistentStart(h *history) error {
	for _, s := range h.streams {
		if _, err := h.sequelOf(s); err != nil {
			return fmt.Errorf("%v: %w", s, err)
		}
	}
	return nil
}

// checkOrderedUniqueComplete demands that the changes after the start are etcd's, one for one,
// and that a watch which gets no more of them is told so.
func checkOrderedUniqueComplete(h *history) error { return h.eachSequel((*sequel).matchesEtcd) }

// checkWholeRevisions demands that each read shows etcd at one revision, and that neither a
// bookmark nor a clean close comes between the events of one.
func checkWholeRevisions(h *history) error {
	for _, o := range h.operations {
		if err := h.showsOneRevision(o); err != nil {
			return fmt.Errorf("%v: %w", o, err)
		}
	}
	return h.eachSequel((*sequel).keepsRevisionsWhole)
}

// checkHonestBookmarks demands that a bookmark follows every matching event up to its revision and
// none beyond, and that bookmarks reach a revision which changed no Pod.
func checkHonestBookmarks(h *history) error { return h.eachSequel((*sequel).hasHonestBookmarks) }

// checkIsolation demands that the other watches finish while some clients read nothing at all, that
// those hold a bounded backlog within the memory budget, and that they then get everything or 410.
func checkIsolation(h *history) error {
	for _, s := range h.streams {
		switch {
		case s.stock:
		case s.ending == stalled:
			return fmt.Errorf("%v made no progress beside stuck clients", s)
		case s.backlog > maxBacklog:
			return fmt.Errorf("%v had %d events waiting", s, s.backlog)
		case s.pace != prompt && s.ending == failed && len(s.events) > 0 && !apierrors.IsResourceExpired(s.err):
			return fmt.Errorf("%v was slow and got %v, want 410", s, s.err)
		}
	}
	for _, m := range h.memory {
		if m.History > m.Budget {
			return fmt.Errorf("stuck clients left %d bytes of history under a budget of %d", m.History, m.Budget)
		}
	}
	return nil
}

// sequel is the part of a stream after its initial events, beside what etcd says it should be.
type sequel struct {
	*stream
	ledger ledger
	start  int64
	got    []testenv.Event // with bookmarks
	want   []testenv.Event // without, up to the end of the ledger
}

// eachSequel leaves streams with a bad start to checkConsistentStart.
func (h *history) eachSequel(check func(*sequel) error) error {
	for _, s := range h.streams {
		if q, _ := h.sequelOf(s); q != nil {
			if err := check(q); err != nil {
				return fmt.Errorf("%v, started at revision %d: %w", s, q.start, err)
			}
		}
	}
	return nil
}

// sequelOf finds where a stream starts. It returns nil if the stream ended before it got there.
func (h *history) sequelOf(s *stream) (*sequel, error) {
	if s.sequel == nil {
		s.sequel = sync.OnceValues(func() (*sequel, error) { return h.findStart(s) })
	}
	return s.sequel()
}

func (h *history) findStart(s *stream) (*sequel, error) {
	end := slices.IndexFunc(s.events, testenv.Event.EndsInitialEvents)
	switch {
	case end >= 0 && (!s.isWatchList() || slices.ContainsFunc(s.events[end+1:], testenv.Event.EndsInitialEvents)):
		return nil, errors.New("a bookmark ends initial events where none should")
	case end >= 0:
		start := testenv.Revision(s.events[end].Pod)
		r := h.ledger.at(start)
		if r == nil || start < s.requested() {
			return nil, fmt.Errorf("it cannot start at revision %d", start)
		}
		if snapshot := r.snapshot(s); len(snapshot) != end || !addsFrom(snapshot, s.events[:end]) {
			return nil, fmt.Errorf("the initial events %v are not etcd's %d objects at revision %d", s.events[:end], len(snapshot), start)
		}
		return &sequel{s, h.ledger, start, s.events[end+1:], h.ledger.eventsAfter(start, s)}, nil
	case !s.wantsSnapshot() && s.requested() > 0:
		return &sequel{s, h.ledger, s.requested(), s.events, h.ledger.eventsAfter(s.requested(), s)}, nil
	}
	return h.inferStart(s)
}

// inferStart is for a stream that does not name its first revision. It takes one that makes the
// whole stream right or, failing that, the last that makes the initial events right.
func (h *history) inferStart(s *stream) (*sequel, error) {
	lowest := max(h.ledger[0].number, s.requested())
	if s.query.RV == "" {
		lowest = s.floor
	}
	var fallback *sequel
	want := h.ledger.eventsAfter(lowest, s)
	for start := lowest; ; {
		var snapshot map[string]*example.Pod
		if s.wantsSnapshot() {
			snapshot = h.ledger.at(start).snapshot(s)
		}
		n := len(snapshot)
		if addsFrom(snapshot, s.events[:min(n, len(s.events))]) {
			if (len(s.events) < n || s.isWatchList() && len(s.events) == n) && s.mayEndAnywhere() {
				return nil, nil
			}
			if len(s.events) >= n && !s.isWatchList() {
				fallback = &sequel{s, h.ledger, start, s.events[n:], want}
				if fallback.fits() {
					return fallback, nil
				}
			}
		}
		if len(want) == 0 {
			break
		}
		// Revisions without a matching event offer no other start.
		start = testenv.Revision(want[0].Pod)
		for len(want) > 0 && testenv.Revision(want[0].Pod) == start {
			want = want[1:]
		}
	}
	if fallback == nil {
		return nil, fmt.Errorf("it does not begin with all of etcd's content at any revision from %d on: %v", lowest, s.events[:min(len(s.events), 20)])
	}
	return fallback, nil
}

func (q *sequel) fits() bool {
	// Most candidates fail here, before any difference is worded.
	if i := slices.IndexFunc(q.got, func(e testenv.Event) bool { return !isBookmark(e) }); i >= 0 &&
		(len(q.want) == 0 || q.got[i].Pod.ResourceVersion != q.want[0].Pod.ResourceVersion) {
		return false
	}
	return q.matchesEtcd() == nil && q.hasHonestBookmarks() == nil && q.keepsRevisionsWhole() == nil
}

func (r *revision) snapshot(s *stream) map[string]*example.Pod {
	matches, pods := selects(s.query), map[string]*example.Pod{}
	for key, obj := range r.state.Items {
		if pod := obj.(*example.Pod); matches(pod) {
			pods[idOf(key)] = pod
		}
	}
	return pods
}

// addsFrom reports whether each event adds another Pod of the snapshot.
func addsFrom(snapshot map[string]*example.Pod, events []testenv.Event) bool {
	seen := map[string]bool{}
	for _, e := range events {
		id := testenv.ID(e.Pod)
		if e.Type != watch.Added || seen[id] || !reflect.DeepEqual(snapshot[id], e.Pod) {
			return false
		}
		seen[id] = true
	}
	return true
}

func (l ledger) eventsAfter(start int64, s *stream) []testenv.Event {
	matches := selects(s.query)
	var events []testenv.Event
	for _, r := range l.after(start) {
		for _, c := range r.changes {
			switch was, is := matches(c.before), matches(c.after); {
			case was && is:
				events = append(events, testenv.Event{Type: watch.Modified, Pod: c.after})
			case is:
				events = append(events, testenv.Event{Type: watch.Added, Pod: c.after})
			case was:
				// Only the version differs, so the rest can be shared.
				last := *c.before
				last.ResourceVersion = testenv.RV(r.number)
				events = append(events, testenv.Event{Type: watch.Deleted, Pod: &last})
			}
		}
	}
	return events
}

func (q *sequel) changes() []testenv.Event {
	return slices.DeleteFunc(slices.Clone(q.got), isBookmark)
}

func (q *sequel) matchesEtcd() error {
	changes := q.changes()
	for i, got := range changes {
		if i == len(q.want) {
			return fmt.Errorf("got %v after etcd's last change", got)
		}
		if want := q.want[i]; got.String() != want.String() {
			return fmt.Errorf("change %d is %v, want %v", i, got, want)
		} else if !reflect.DeepEqual(got, want) {
			return fmt.Errorf("%v is wrong (-want +got):\n%s", got, cmp.Diff(want, got))
		}
	}
	switch {
	case q.ending == stalled && len(changes) < len(q.want):
		return fmt.Errorf("%v never came", q.want[len(changes)])
	case q.ending == closed && !q.stock:
		return errors.New("a running replica closed it without an error")
	}
	return nil
}

// splitsRevision reports whether the first n changes end in the middle of a revision.
func (q *sequel) splitsRevision(n int) bool {
	return n > 0 && n < len(q.want) && q.want[n-1].Pod.ResourceVersion == q.want[n].Pod.ResourceVersion
}

func (q *sequel) keepsRevisionsWhole() error {
	changes := 0
	for _, e := range q.got {
		if !isBookmark(e) {
			changes++
		} else if q.splitsRevision(changes) {
			return fmt.Errorf("%v comes before %v, in the middle of a revision", e, q.want[changes])
		}
	}
	if !q.mayEndAnywhere() && q.splitsRevision(changes) {
		return fmt.Errorf("it was closed without an error before %v, in the middle of a revision", q.want[changes])
	}
	return nil
}

func (q *sequel) hasHonestBookmarks() error {
	changes, reached := 0, q.start
	for _, e := range q.got {
		revision := testenv.Revision(e.Pod)
		switch {
		case !isBookmark(e):
			changes++
		case !q.query.Bookmarks:
			return fmt.Errorf("%v was not asked for", e)
		case revision < reached:
			return fmt.Errorf("%v goes back from revision %d", e, reached)
		case revision > q.ledger.last().number:
			return fmt.Errorf("%v is ahead of etcd", e)
		case changes < len(q.want) && testenv.Revision(q.want[changes].Pod) <= revision:
			return fmt.Errorf("%v comes before %v", e, q.want[changes])
		}
		reached = max(reached, revision)
	}
	if q.ending == stalled && q.query.Bookmarks && changes == len(q.want) {
		return fmt.Errorf("bookmarks stopped at revision %d", reached)
	}
	return nil
}
