package robustness

import (
	"errors"
	"slices"
	"strconv"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage/testing/correctness"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
)

// sample is a small correct history, with names for the parts that tests spoil. Revision n is
// committed between the times 10n and 10n+5:
//
//	2  x is created, red
//	3  y is created, red, by a write that got no answer
//	4  x and y change in one transaction
//	5  x turns blue
//	6  no Pod changes
type sample struct {
	*history
	watchList, legacy *stream // of red Pods, both from revision 2
	get, list         *operation
}

func newSample(t *testing.T) sample {
	const x, y = "a/x", "a/y"
	write := func(id, stamp, color string) put { return put{etcdKey(id), content{stamp, color, "n1"}.encode(id)} }
	direct := func(at int) put { return put{directKey, []byte(strconv.Itoa(at))} }
	h := &history{ledger: newLedger(), start: 1}
	for i, puts := range [][]put{
		{write(x, "2", "red")},
		{write(y, "3", "red")},
		{write(x, "4", "red"), write(y, "4", "red"), direct(40)},
		{write(x, "5", "blue"), direct(50)},
		{direct(60)},
	} {
		var err error
		if h.ledger, err = h.ledger.extend(int64(10*(i+2)+5), puts...); err != nil {
			t.Fatal(err)
		}
	}
	s := sample{history: h}
	create := func(id, stamp string, call int64) *operation {
		return &operation{stamp: stamp, call: call, end: call + 1, request: correctness.Request{
			Op: correctness.OpCreate, Key: resourcePrefix + id,
			Create: correctness.CreateRequest{Object: content{stamp, "red", "n1"}.applyTo(&example.Pod{}, id)},
		}}
	}
	created := create(x, "2", 20)
	created.response.Object = s.pod(x, 2)
	h.unknown = []*operation{create(y, "lost", 28), create(y, "3", 29)}
	s.get = &operation{call: 56, end: 57, request: correctness.Request{Op: correctness.OpGet, Key: resourcePrefix + x}}
	s.get.response.Object = s.pod(x, 5)
	s.list = &operation{call: 56, end: 57, request: listRequest(testenv.At(4))}
	s.list.response.Object = listOf(4, s.pod(x, 4), s.pod(y, 4))
	h.operations = []*operation{created, s.get, s.list}
	h.final = []*example.PodList{listOf(6, s.pod(x, 5), s.pod(y, 4))}

	end := bookmarkAt(2)
	end.Pod.Annotations = map[string]string{metav1.InitialEventsAnnotationKey: "true"}
	red := testenv.Query{Labels: "color=red"}
	s.watchList = &stream{query: red.WatchList(), floor: 2, ending: finished, events: []testenv.Event{
		0: {Type: watch.Added, Pod: s.pod(x, 2)},
		1: end,
		2: {Type: watch.Added, Pod: s.pod(y, 3)},
		3: {Type: watch.Modified, Pod: s.pod(x, 4)},
		4: {Type: watch.Modified, Pod: s.pod(y, 4)},
		5: {Type: watch.Deleted, Pod: stamped(s.pod(x, 4), 5)},
		6: bookmarkAt(6),
	}}
	s.legacy = &stream{query: red, floor: 2, ending: finished, events: slices.DeleteFunc(slices.Clone(s.watchList.events), isBookmark)}
	h.streams = []*stream{s.watchList, s.legacy}
	return s
}

func (s sample) pod(id string, revision int64) *example.Pod {
	return s.ledger.at(revision).state.Items[resourcePrefix+id].(*example.Pod)
}

func listOf(revision int64, pods ...*example.Pod) *example.PodList {
	list := &example.PodList{ListMeta: metav1.ListMeta{ResourceVersion: testenv.RV(revision)}}
	for _, pod := range pods {
		list.Items = append(list.Items, *pod)
	}
	return list
}

func bookmarkAt(revision int64) testenv.Event {
	return testenv.Event{Type: watch.Bookmark, Pod: stamped(&example.Pod{}, revision)}
}

func (s *stream) drop(i int)                    { s.events = slices.Delete(s.events, i, i+1) }
func (s *stream) insert(i int, e testenv.Event) { s.events = slices.Insert(s.events, i, e) }
func (s *stream) endAfter(i int, how ending)    { s.events, s.ending = s.events[:i+1], how }

func TestCheckersAcceptACorrectHistory(t *testing.T) {
	h := newSample(t).history
	for _, c := range checkers {
		if err := c.check(h); err != nil {
			t.Errorf("%s: %v", c.guarantee, err)
		}
	}
}

func TestCheckersCatch(t *testing.T) {
	for _, c := range []struct {
		name  string
		spoil func(sample)
		check func(*history) error
		want  string
	}{
		{"a missing initial event", func(s sample) { s.watchList.drop(0) }, checkConsistentStart, "are not etcd's"},
		{"a missing initial event with no bookmark", func(s sample) { s.legacy.drop(0) }, checkConsistentStart, "does not begin with"},
		{"a missing end of initial events", func(s sample) { s.watchList.drop(1) }, checkConsistentStart, "does not begin with"},
		{"a second end of initial events", func(s sample) { s.watchList.insert(2, s.watchList.events[1]) }, checkConsistentStart, "where none should"},

		{"a dropped event", func(s sample) { s.watchList.drop(2) }, checkOrderedUniqueComplete, "change 0 is"},
		{"a dropped event with no bookmarks", func(s sample) { s.legacy.drop(2) }, checkOrderedUniqueComplete, "change 0 is"},
		{"a dropped last event", func(s sample) { s.legacy.endAfter(3, stalled) }, checkOrderedUniqueComplete, "never came"},
		{"a duplicate", func(s sample) { s.watchList.insert(3, s.watchList.events[2]) }, checkOrderedUniqueComplete, "change 1 is"},
		{"swapped events", func(s sample) { slices.Reverse(s.watchList.events[2:4]) }, checkOrderedUniqueComplete, "change 0 is"},
		{"the new body on leaving a selector", func(s sample) { s.watchList.events[5].Pod = s.pod("a/x", 5) }, checkOrderedUniqueComplete, "is wrong"},
		{"a silent end", func(s sample) { s.watchList.endAfter(2, closed) }, checkOrderedUniqueComplete, "without an error"},

		{"a bookmark inside a revision", func(s sample) { s.watchList.insert(4, bookmarkAt(4)) }, checkWholeRevisions, "middle of a revision"},
		{"a shutdown inside a revision", func(s sample) { s.watchList.endAfter(3, shutDown) }, checkWholeRevisions, "middle of a revision"},
		{"a list of half a revision", func(s sample) { s.list.response.Object = listOf(4, s.pod("a/x", 4), s.pod("a/y", 3)) }, checkWholeRevisions, "differs"},
		{"a consistent list that names too late a revision", func(s sample) {
			s.list.request, s.list.response.Object = listRequest(testenv.Query{}), listOf(5, s.pod("a/x", 4), s.pod("a/y", 4))
		}, checkWholeRevisions, "got [a/x@4 a/y@4] with 0 remaining and the token \"\", and etcd had [a/x@5 a/y@4]"},

		{"an early bookmark", func(s sample) { s.watchList.insert(2, bookmarkAt(3)) }, checkHonestBookmarks, "comes before"},
		{"a bookmark that goes back", func(s sample) { s.watchList.insert(7, bookmarkAt(5)) }, checkHonestBookmarks, "goes back"},
		{"bookmarks that stop", func(s sample) { s.watchList.endAfter(5, stalled) }, checkHonestBookmarks, "stopped"},

		{"a stale read", func(s sample) { s.get.response.Object = s.pod("a/x", 4) }, checkLinearizableReads, "cannot go on with Get"},
		{"a stale list", func(s sample) { s.list.request = listRequest(testenv.Query{}) }, checkLinearizableReads, "cannot go on with List"},
		{"a stale watch-list", func(s sample) { s.watchList.floor = 3 }, checkLinearizableReads, "etcd had reached 3"},
		{"a write that nobody made", func(s sample) { s.unknown = s.unknown[:1] }, checkLinearizableReads, "no write explains revision 3"},
		{"a 410 with no compaction", func(s sample) {
			s.list.response = correctness.Response{Err: apierrors.NewResourceExpired("too old")}
		}, checkLinearizableReads, "cannot go on with List"},

		{"a watch that is held up", func(s sample) { s.legacy.ending = stalled }, checkIsolation, "no progress"},
		{"an unbounded backlog", func(s sample) { s.legacy.backlog = maxBacklog + 1 }, checkIsolation, "events waiting"},
		{"history over budget", func(s sample) { s.memory = []cacher.MemoryStatus{{Budget: 1, History: 2}} }, checkIsolation, "budget"},
		{"a slow client without its 410", func(s sample) {
			s.legacy.pace, s.legacy.ending, s.legacy.err = slow, failed, errors.New("broken")
		}, checkIsolation, "want 410"},

		{"a key of the library's own", func(s sample) { s.ledger.at(2).strayKeys = []string{"/lock"} }, checkSameData, "/lock"},
		{"another encoding", func(s sample) { s.ledger.at(2).changes[0].stored = []byte("{}") }, checkSameData, "stored"},
		{"a lost write", func(s sample) { s.operations[0].response.Object = stamped(s.pod("a/x", 2), 6) }, checkSameData, "does not have"},
		{"a replica that has diverged", func(s sample) { s.final[0] = listOf(6, s.pod("a/x", 5)) }, checkSameData, "last list"},
	} {
		t.Run(c.name, func(t *testing.T) {
			s := newSample(t)
			c.spoil(s)
			if err := c.check(s.history); err == nil || !strings.Contains(err.Error(), c.want) {
				t.Errorf("got %v, want an error with %q", err, c.want)
			}
		})
	}
}

func TestCheckLevel(t *testing.T) {
	if err := checkLevel([]int{1, 5, 10, 30, 10, 30, 11, 31}, 2); err != nil {
		t.Errorf("a sawtooth after a warm-up: %v", err)
	}
	if checkLevel([]int{10, 11, 12, 13, 14, 15, 16, 17}, 2) == nil {
		t.Error("a steady leak passed")
	}
}
