package robustness

import (
	"context"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"

	"github.com/crowsnest/crowsnest/integration/testenv"
)

// slowPause makes a slow client of everything fall behind, and a selective one hover at the edge.
const slowPause = 40 * time.Millisecond

// anyWatch returns a watch with any of the ways to start.
func (c client) anyWatch() testenv.Query {
	q := c.anyScope()
	q.Bookmarks = c.rng.IntN(3) > 0
	recent := testenv.RV(c.recentRevision())
	switch c.rng.IntN(8) {
	case 0, 1, 2:
		q.RV = pick(c.rng, "", "", "0", recent)
		q = q.WatchList()
	case 3, 4:
		q.RV = pick(c.rng, "", "0")
	case 5:
		q.RV, q.InitialEvents, q.Match = pick(c.rng, "", "0"), new(c.rng.IntN(2) == 0), metav1.ResourceVersionMatchNotOlderThan
	default:
		q.RV = recent
	}
	return q
}

// watchAround opens one watch after another, each for less than a lifetime. Half of the time it
// resumes the last one on the other replica.
func (c client) watchAround(pace pace, lifetime time.Duration) {
	var last *stream
	for side := c.rng.IntN(2); rest(c.running, c.rng, requestPause); side = 1 - side {
		s := &stream{query: c.anyWatch(), pace: pace}
		if c.rng.IntN(2) == 0 && last != nil && len(last.events) > 0 {
			if revision := testenv.Revision(last.events[len(last.events)-1].Pod); revision >= c.start {
				s.query, s.resumed = last.query, true
				s.query.RV, s.query.Match, s.query.InitialEvents = testenv.RV(revision), "", nil
			}
		}
		c.watch(c.replicas[side].process.Load(), s, time.Duration(c.rng.Int64N(int64(lifetime))))
		last = s
	}
}

// watch runs and records a watch. One that is open at the round's end reads up to the last writes,
// whatever its lifetime.
func (c client) watch(p *process, s *stream, lifetime time.Duration) {
	s.replica, s.stock, s.floor = p.name, p.cacher == nil, c.reached()
	if s.stock && s.query.RV == "" && s.query.InitialEvents == nil {
		// The stock cacher takes the one for the other. Over HTTP it is never asked.
		s.query.RV = "0"
	}
	ctx, cancel := context.WithCancel(asRequest(c.t.Context()))
	defer cancel()

	c.opening.RLock()
	if c.running.Err() != nil {
		c.opening.RUnlock()
		return
	}
	impatience := time.AfterFunc(requestTimeout, cancel)
	w, err := p.WatchPods(ctx, s.query)
	inTime := impatience.Stop()
	c.opening.RUnlock()
	if err != nil {
		if !unanswered(err) {
			c.t.Errorf("%v was refused: %v", s, err)
		}
		return
	}
	defer w.Stop()
	if !inTime {
		return
	}
	if s.pace == stuck {
		<-c.unstuck.Done()
	}
	s.ending = c.consume(s, w.ResultChan(), lifetime)
	if s.ending == closed && p.stopping.Load() {
		s.ending = shutDown
	}
	if s.err != nil && strings.Contains(s.err.Error(), errKMS.Error()) {
		c.t.Errorf("%v was told of a passing failure: %v", s, s.err)
	}
	c.recordStream(s)
}

func (c client) consume(s *stream, events <-chan watch.Event, lifetime time.Duration) ending {
	overWire := c.rng.IntN(2) == 0
	sealed, deadline := c.sealed.Done(), time.After(lifetime)
	var changed, bookmarked int64
	// A client that has fallen behind and then hurries makes the server take it back.
	dawdling := s.pace == slow
	for {
		if sealed == nil && changed >= c.lastWrites && (!s.query.Bookmarks || s.stock || bookmarked >= c.lastRevision) {
			return finished
		}
		s.backlog = max(s.backlog, len(events))
		if len(events) == cap(events) {
			s.filled, dawdling = true, dawdling && c.rng.IntN(5) > 0
		}
		select {
		case <-sealed:
			sealed, deadline = nil, time.After(testenv.Timeout)
		case <-deadline:
			if sealed == nil {
				return stalled
			}
			return left
		case <-c.t.Context().Done():
			return left
		case event, open := <-events:
			if !open {
				return closed
			}
			if event.Type == watch.Error {
				s.err = apierrors.FromObject(event.Object)
				return failed
			}
			pod, err := podOf(event.Object, overWire)
			if err != nil {
				c.t.Errorf("%v: %v", s, err)
				return left
			}
			s.events = append(s.events, testenv.Event{Type: event.Type, Pod: pod})
			if event.Type == watch.Bookmark {
				bookmarked = testenv.Revision(pod)
			} else {
				changed = max(changed, testenv.Revision(pod))
			}
			if dawdling {
				rest(c.running, c.rng, 2*slowPause)
			}
			dawdling = dawdling || s.pace == slow && len(events) == 0
		}
	}
}

// podOf gets an event's Pod as the HTTP handler would, through a shared frame, or as code in the
// server would.
func podOf(obj runtime.Object, overWire bool) (*example.Pod, error) {
	if !overWire {
		return testenv.Unwrap(obj).(*example.Pod), nil
	}
	frame, err := runtime.Encode(testenv.ProtobufCodec, obj)
	if err != nil {
		return nil, err
	}
	pod := &example.Pod{}
	return pod, runtime.DecodeInto(testenv.ProtobufCodec, frame, pod)
}
