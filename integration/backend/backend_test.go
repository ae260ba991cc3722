package backend

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/registry/generic/registry"
	genericapiserver "k8s.io/apiserver/pkg/server"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestAnInformerSyncsAndFollows(t *testing.T) {
	withEachProgress(t, func(t *testing.T, s scene) {
		s.backend.write() // of another resource
		informer, lists := testenv.NewServer(s.Store).StartInformer(t, testenv.Query{}), map[bool]int64{true: 1}[s.backend.progress != answers]
		informer.Await(t, s.backend.state())
		for i := range 20 {
			s.backend.put(fmt.Sprint("ns/", i%7))
			time.Sleep(300 * time.Millisecond)
		}
		informer.Await(t, s.backend.state())
		expect.Equal(t, "lists, changes and rebuilds", [...]int64{int64(informer.Lists.Load()), int64(informer.Changes.Load()), s.status().Rebuilds}, [...]int64{lists, 20, 0})
		expect.Contains(t, "what is reduced", s.status().Reduced, "no audit or backfill")
		expect.Equal(t, "progress is reduced", strings.Contains(s.status().Reduced, "RequestWatchProgress"), s.backend.progress != answers)
	})
}

func TestAConsistentListSeesWhatTheWatchHasNotDelivered(t *testing.T) {
	for name, p := range map[string]progress{"refuses": refuses, "ignores": ignores} {
		run(t, name, p, func(t *testing.T, s scene) {
			s.backend.write("ns/unsent")
			expect.NoError(t, testenv.StateOf(s.MustList(t, testenv.Query{})).Equal(s.backend.state()))
			first := s.MustList(t, testenv.Query{Limit: 3})
			rest := s.MustList(t, testenv.Query{Limit: 3, Continue: first.Continue})
			expect.Equal(t, "the pages of the store's own token", [2]int{len(first.Items), len(rest.Items)}, [2]int{3, 1})
		})
	}
}

func TestAFillTakesManyPages(t *testing.T) {
	run(t, "pages", answers, func(t *testing.T, s scene) {
		var ids []string
		for i := range 1200 {
			ids = append(ids, fmt.Sprint("many/", i))
		}
		s.backend.write(ids...)
		s.backend.with(func() { s.backend.compacted = s.backend.revision; s.backend.endWatches() })
		s.expectCached(t)
		if stats, err := s.Stats(t.Context()); err != nil || stats.ObjectCount != 1203 || stats.EstimatedAverageObjectSizeBytes == 0 {
			t.Errorf("the cache's own figures: %+v, %v", stats, err)
		}
	})
}

func TestAStoreThatCannotCountIsNotShownAsEmpty(t *testing.T) {
	run(t, "uncached", answers, func(t *testing.T, s scene) {
		replica := crowsnest.NewReplica(t, cacher.WithBackend(s.backend.open))
		_, err := replica.OpenUncached(testenv.Pods(testenv.TransportTo())).Stats(t.Context())
		expect.NoError(t, err)
		expect.Equal(t, "the count", replica.Status().Resources[0].StoredObjects, nil)
	})
}

func TestASelectorGetsAnIndexThatFollowsChanges(t *testing.T) {
	withEachProgress(t, func(t *testing.T, s scene) {
		for i := range 200 {
			s.backend.put(fmt.Sprint("many/", i))
			time.Sleep(time.Millisecond) // The store's channel is short.
		}
		for _, id := range []string{"ns/a", "other/c"} {
			events := s.backend.write(id)
			testenv.SetLabels("app=rare")(events[0].Object.(*example.Pod))
			s.backend.send(events...)
			s.expectCached(t)
			s.MustList(t, testenv.Query{RV: "0", Labels: "app=rare"})
			expect.Equal(t, "indexes", s.status().Indexes, 1)
		}
		s.backend.put("ns/a") // without the label
		s.expectCached(t)
		got := testenv.StateOf(s.MustList(t, testenv.Query{RV: "0", Labels: "app=rare"}))
		expect.NoError(t, got.Equal(testenv.State{"other/c": s.backend.state()["other/c"]}))
	})
}

func TestNoReadShowsPartOfARevision(t *testing.T) {
	run(t, "with progress", answers, func(t *testing.T, s scene) {
		s.backend.put("ns/proof")
		s.expectCached(t)
		synctest.Wait() // for the last of the answers that prove the store to report progress
		before := s.backend.state()
		s.backend.with(func() { s.backend.progress = ignores })
		events := s.backend.write("ns/a", "ns/b")
		s.backend.send(events[0])
		time.Sleep(10 * time.Second)
		expect.NoError(t, testenv.StateOf(s.MustList(t, testenv.Query{RV: "0"})).Equal(before))
		s.backend.send(events[1], bookmarkAt(testenv.RV(revisionOf(events[1]))))
		s.expectCached(t)
		expect.Equal(t, "rebuilds", s.status().Rebuilds, 0)
	})
	run(t, "across the end of a watch", refuses, func(t *testing.T, s scene) {
		stream := s.MustWatch(t, testenv.From(11))
		events := s.backend.write("ns/a", "ns/b")
		s.backend.send(events[0])
		s.backend.with(s.backend.endWatches)
		for _, e := range events {
			stream.Expect(t, watch.Modified, e.Object.(*example.Pod))
		}
	})
}

func TestAWatchThatEndsIsResumed(t *testing.T) {
	withEachProgress(t, func(t *testing.T, s scene) {
		stream := s.MustWatch(t, testenv.From(11))
		for i := range 3 {
			s.backend.with(s.backend.endWatches)
			stream.Expect(t, watch.Added, s.backend.put(fmt.Sprint("missed/", i)))
		}
		expect.Equal(t, "rebuilds", s.status().Rebuilds, 0)
	})
}

func TestAQuietWatchStaysOpenAndKeepsItsPlace(t *testing.T) {
	withEachProgress(t, func(t *testing.T, s scene) {
		stream := s.MustWatch(t, testenv.From(11))
		time.Sleep(5 * time.Minute)
		s.backend.with(func() {
			expect.Equal(t, "watches opened on the store", len(s.backend.watches), 1)
			s.backend.endWatches()
		})
		stream.Expect(t, watch.Added, s.backend.put("ns/missed"))
		expect.Equal(t, "rebuilds", s.status().Rebuilds, 0)
	})
}

func TestAStoreThatWasAwayIsListedAgain(t *testing.T) {
	withEachProgress(t, func(t *testing.T, s scene) {
		stream, before := s.MustWatch(t, testenv.From(11)), s.backend.state()
		s.backend.with(func() { s.backend.down = true; s.backend.endWatches() })
		time.Sleep(time.Hour)
		expect.Equal(t, "the state", s.status().State, cacher.StateResuming)
		expect.Contains(t, "its cause", s.status().Cause, errDown.Error())
		expect.NoError(t, testenv.StateOf(s.MustList(t, testenv.Query{RV: "0"})).Equal(before))
		if _, err := s.ListPods(t.Context(), testenv.Query{}); !errors.Is(err, errDown) {
			t.Errorf("a consistent list of a store that is away: %v", err)
		}
		// It comes back with another history, which has passed the old revision.
		s.backend.with(func() { s.backend.revision, s.backend.log = 3, nil })
		s.backend.write("ns/restored")
		s.backend.with(func() { s.backend.revision, s.backend.down = 20, false })
		stream.ExpectError(t, http.StatusGone)
		s.expectCached(t)
	})
}

func TestOnlyAnswersProveProgress(t *testing.T) {
	for name, c := range map[string]struct {
		progress progress
		behind   int64
	}{"bookmarks beside a refusal": {refuses, 0}, "stale bookmarks": {ignores, 1}} {
		run(t, name, c.progress, func(t *testing.T, s scene) {
			for range 2 * 3 {
				s.backend.send(bookmarkAt(testenv.RV(testenv.Revision(s.backend.put("ns/a")) - c.behind)))
				time.Sleep(5 * time.Millisecond)
			}
			s.backend.put("ns/last")
			time.Sleep(2 * time.Second)
			expect.NoError(t, testenv.StateOf(s.MustList(t, testenv.Query{RV: "0"})).Equal(s.backend.state()))
		})
	}
}

func TestAStoreThatStopsAnsweringHoldsNoEventForGood(t *testing.T) {
	run(t, "silent", answers, func(t *testing.T, s scene) {
		s.backend.put("ns/proof")
		s.expectCached(t)
		s.backend.with(func() { s.backend.progress = ignores })
		s.backend.put("ns/held")
		s.expectCached(t)
	})
}

var failure = watch.Event{Type: watch.Error, Object: &apierrors.NewInternalError(errDown).ErrStatus}

func TestAPassingErrorReachesNoWatcher(t *testing.T) {
	withEachProgress(t, func(t *testing.T, s scene) {
		stream := s.MustWatch(t, testenv.From(11))
		s.backend.send(failure)
		stream.Expect(t, watch.Added, s.backend.put("ns/next"))
	})
}

func TestABrokenWatchRebuildsTheCache(t *testing.T) {
	eventAt := func(kind watch.EventType, id, resourceVersion string) watch.Event {
		pod := testenv.Pod(id)
		pod.ResourceVersion = resourceVersion
		return watch.Event{Type: kind, Object: pod}
	}
	sending := func(events ...watch.Event) func(*memStore) { return func(s *memStore) { s.send(events...) } }
	for name, c := range map[string]struct {
		fault func(*memStore)
		cause string
	}{
		"an old revision":        {sending(eventAt(watch.Modified, "ns/a", "5")), "out of order"},
		"revisions that go back": {sending(eventAt(watch.Modified, "ns/a", "14"), eventAt(watch.Modified, "ns/b", "13")), "out of order"},
		"no number":              {sending(eventAt(watch.Modified, "ns/a", "v12")), `"v12", which is not a positive number`},
		"a bookmark without one": {sending(bookmarkAt("")), "not a positive number"},
		"a change of nothing":    {sending(eventAt(watch.Modified, "ns/x", "12"), bookmarkAt("12")), "is not cached"},
		"another type":           {sending(watch.Event{Type: watch.Added, Object: &example.PodList{}}), "in place of a *example.Pod"},
		"no object":              {sending(watch.Event{Type: watch.Bookmark}), "has no metadata"},
		"a lasting error": {func(s *memStore) {
			for range 5 {
				s.send(failure)
				time.Sleep(10 * time.Second)
			}
		}, errDown.Error()},
		"watches that end":              {func(s *memStore) { s.with(func() { s.hangUp = true; s.endWatches() }) }, "its watches end with nothing to show"},
		"watches that cannot be opened": {func(s *memStore) { s.with(func() { s.noWatch = true; s.endWatches() }) }, errors.ErrUnsupported.Error()},
		"watches that end within a revision": {func(s *memStore) {
			s.write("ns/a", "ns/b")
			s.with(func() { s.hangUp = true; s.endWatches() })
		}, "its watches end with nothing to show"},
		"a compaction in between": {func(s *memStore) { s.write(); s.with(func() { s.compacted = s.revision; s.endWatches() }) }, "too old"},
		"a restore":               {func(s *memStore) { s.with(func() { s.revision, s.log = 3, nil }) }, "went back from 11 to 3"},
	} {
		t.Run(name, func(t *testing.T) {
			withEachProgress(t, func(t *testing.T, s scene) {
				stream := s.MustWatch(t, testenv.From(11))
				c.fault(s.backend)
				expect.Contains(t, "the watcher's error", stream.ExpectError(t, http.StatusGone).Message, c.cause)
				s.backend.with(func() { s.backend.hangUp, s.backend.noWatch = false, false })
				s.backend.put("ns/later")
				s.expectCached(t)
			})
		})
	}
	for name, arrive := range map[string]func(*memStore, watch.Event){
		"a straggler":                   func(s *memStore, e watch.Event) { s.send(e) },
		"one behind the end of a watch": func(s *memStore, _ watch.Event) { s.with(s.endWatches) },
	} {
		run(t, name, refuses, func(t *testing.T, s scene) {
			stream, events := s.MustWatch(t, testenv.From(11)), s.backend.write("ns/a", "ns/b")
			s.backend.send(events[0])
			stream.Expect(t, watch.Modified, events[0].Object.(*example.Pod))
			arrive(s.backend, events[1])
			stream.ExpectError(t, http.StatusGone)
			s.expectCached(t)
		})
	}
}

func TestABrokenListFillsNoCache(t *testing.T) {
	for cause, spoil := range map[string]func(*example.PodList){
		`a list has the resource version ""`:     func(l *example.PodList) { l.ResourceVersion = "" },
		`/pods/ns/a has the resource version "x`: func(l *example.PodList) { l.Items[0].ResourceVersion = "x" },
		"at revision 99":                         func(l *example.PodList) { l.Items[0].ResourceVersion = "99" },
		"the continue token that it was given":   func(l *example.PodList) { l.Continue = "11 other/c" },
		"have the revisions 12 and 11":           func(l *example.PodList) { l.Continue = "11 other/c" },
	} {
		run(t, cause, answers, func(t *testing.T, s scene) {
			if strings.Contains(cause, "12") {
				s.backend.write()
			}
			s.backend.with(func() { s.backend.spoilList = spoil })
			s.backend.send(bookmarkAt("none"))
			time.Sleep(time.Minute)
			_, err := s.ListPods(t.Context(), testenv.Query{RV: "0"})
			expect.Contains(t, "the refusal", testenv.ExpectStatus(t, err, http.StatusTooManyRequests).Message, cause)
			s.backend.with(func() { s.backend.spoilList = nil })
			s.expectCached(t)
		})
	}
}

func TestInstallTellsOfADecoratorThatItReplaces(t *testing.T) {
	own := new(memStore).open
	for _, c := range []struct {
		resource           string
		decorator, backend generic.StorageDecorator
		lines              int
	}{
		{"replaced", own, nil, 1},
		{"passed-on", own, own, 0},
		{"stock", registry.StorageWithCacher(), nil, 0},
		{"ours", cacher.Decorator(), nil, 0},
	} {
		config := genericapiserver.NewConfig(testenv.Codecs)
		config.RESTOptionsGetter = generic.RESTOptions{Decorator: c.decorator}
		_, err := cacher.Install(config, cacher.WithBackend(c.backend))
		expect.NoError(t, err)
		name := c.resource + rand.Text()
		for range 2 {
			_, err := config.RESTOptionsGetter.GetRESTOptions(schema.GroupResource{Resource: name}, nil)
			expect.NoError(t, err)
		}
		expect.Equal(t, c.resource, len(testenv.Logged("cacher.WithBackend", name)), c.lines)
	}
}
