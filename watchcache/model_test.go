package watchcache

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/sharding"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/watchcache/internal/selector"
	"github.com/crowsnest/crowsnest/watchcache/internal/things"
)

// model is the resource as a list of plain maps, one for each revision.
type model []map[string]*thing

// query is a selector as the model evaluates it: with upstream's predicate, on whole things.
type query struct {
	key       string
	predicate storage.SelectionPredicate
}

func (q query) matches(o *thing) bool {
	if o == nil || things.Key(o) != q.key && (!strings.HasSuffix(q.key, "/") || !strings.HasPrefix(things.Key(o), q.key)) {
		return false
	}
	matches, err := q.predicate.Matches(o)
	return matches && err == nil
}

func (m model) list(q query, revision int64, from string) (items []string) {
	for _, key := range slices.Sorted(maps.Keys(m[revision])) {
		if o := m[revision][key]; key >= from && q.matches(o) {
			items = append(items, describeThing(watch.Added, o))
		}
	}
	return items
}

// changes describes a revision's events in key order, which is the order they are applied in.
func (m model) changes(q query, revision int64) (events []string) {
	before, after := m[revision-1], m[revision]
	var keys []string
	for key, o := range after {
		if before[key] != o {
			keys = append(keys, key)
		}
	}
	for key := range before {
		if after[key] == nil {
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	for _, key := range keys {
		switch was, is := q.matches(before[key]), q.matches(after[key]); {
		case was && is:
			events = append(events, describeThing(watch.Modified, after[key]))
		case is:
			events = append(events, describeThing(watch.Added, after[key]))
		case was:
			gone := before[key].DeepCopy()
			gone.ResourceVersion = strconv.FormatInt(revision, 10)
			events = append(events, describeThing(watch.Deleted, gone))
		}
	}
	return events
}

type client struct {
	*Watcher
	query
	after int64
	want  []string
	got   []string
	slow  bool
}

type simulation struct {
	*fixture
	rng     *rand.Rand
	model   model
	clients []*client
}

func pick[T any](rng *rand.Rand, options ...T) T { return options[rng.IntN(len(options))] }

func (s *simulation) revision() int64 { return int64(len(s.model) - 1) }

func (s *simulation) path() string {
	return fmt.Sprintf("%s/%d", pick(s.rng, "ns1", "ns10", "ns2"), s.rng.IntN(120))
}

func (s *simulation) query() (query, *Selector) {
	q := query{key: pick(s.rng, prefix, prefix, prefix+"ns1/", prefix+s.path())}
	q.predicate.GetAttrs = things.Config().GetAttrs
	q.predicate.Label, _ = labels.Parse(pick(s.rng, "", "", "a=1", "a=2,b=1", "a in (0,2)", "b notin (1)", "!b", "b=", "c=1"))
	if s.rng.IntN(4) == 0 {
		// This changes nothing but who evaluates the selector.
		padding, _ := labels.ParseToRequirements(things.Absent("x", selector.MaxLightWeight+1))
		q.predicate.Label = q.predicate.Label.Add(padding...)
	}
	q.predicate.Field = fields.ParseSelectorOrDie(pick(s.rng, "", "", "", "node=x", "node=", "node!=x", "metadata.namespace=ns2"))
	switch s.rng.IntN(12) {
	case 0:
		q.predicate.Label = labels.Nothing()
	case 1:
		q.predicate.ShardSelector, _ = sharding.NewShardRangeSelector(pick(s.rng, "object.metadata.uid", "object.metadata.namespace"), s.rng.IntN(2), 2)
	}
	sel, err := NewSelector(q.key, strings.HasSuffix(q.key, "/"), q.predicate)
	if err != nil {
		s.t.Fatal(err)
	}
	return q, sel
}

// write applies a few revisions at once, of which some are empty and some have many keys.
func (s *simulation) write() {
	var changes []Change
	for range 1 + s.rng.IntN(3) {
		revision, state := s.revision()+1, maps.Clone(s.model[s.revision()])
		paths := map[string]bool{}
		for range pick(s.rng, 0, 1, 1, 2, 60) {
			paths[s.path()] = true
		}
		for _, path := range slices.Sorted(maps.Keys(paths)) {
			change := Change{Key: prefix + path, Revision: revision, Created: state[prefix+path] == nil}
			if !change.Created && s.rng.IntN(4) == 0 {
				delete(state, change.Key)
			} else {
				o := things.New(path, fmt.Sprint("a=", s.rng.IntN(3), pick(s.rng, "", ",b=1", ",b=")))
				o.GenerateName, o.ResourceVersion = pick(s.rng, "", "x", "y"), strconv.FormatInt(revision, 10)
				state[change.Key], change.Entry = o, s.entry(o, revision)
			}
			changes = append(changes, change)
		}
		s.model = append(s.model, state)
	}
	s.apply(s.revision(), changes...)
}

func (s *simulation) open() {
	q, sel := s.query()
	c := &client{query: q, after: s.revision(), slow: s.rng.IntN(3) == 0}
	request := WatchRequest{Selector: sel, Bookmarks: true}
	if s.rng.IntN(2) == 0 {
		s.Index(sel)
		request.Initial, request.EndBookmark = true, true
		c.want = append(s.model.list(q, c.after, ""), fmt.Sprint("END ", c.after))
	} else {
		c.after = max(1, c.after+2-s.rng.Int64N(20))
		request.After = c.after
	}
	floor, _ := s.HistoryFloor()
	var err error
	if c.Watcher, err = s.Watch(s.t.Context(), request); err == nil {
		s.clients = append(s.clients, c)
	} else if later, _ := s.HistoryFloor(); c.after >= max(floor, later) {
		s.t.Fatalf("a watch from %d failed with history back to %d: %v", c.after, later, err)
	}
}

func (s *simulation) list() {
	q, sel := s.query()
	s.Index(sel)
	revision, from := max(1, s.revision()-s.rng.Int64N(15)), pick(s.rng, "", prefix+s.path())
	snapshot := s.Rewind(revision, s.Everything(), 0)
	if floor, _ := s.HistoryFloor(); snapshot == nil {
		if revision >= floor {
			s.t.Fatalf("no snapshot of %d with history back to %d", revision, floor)
		}
		return
	}
	whole := snapshot
	if rewound := s.Rewind(revision, sel, 0); rewound != nil && s.rng.IntN(2) == 0 {
		snapshot = rewound
	}
	s.Keep(snapshot)
	var got []string
	for e := range snapshot.Select(sel, from) {
		got = append(got, describeThing(watch.Added, e.Object().(*thing)))
	}
	expect(s.t, got, s.model.list(q, revision, from)...)
	if got, want := whole.Count(sel, from), len(s.model.list(query{key: q.key}, revision, from)); got != want {
		s.t.Fatalf("counted %d keys, want %d", got, want)
	}
}

// check compares a client's stream with the model's, and reports whether it ended in 410.
func (s *simulation) check(c *client) (expired bool) {
	dueBy := map[string]int{} // how many events a bookmark must follow
	for revision := c.after; revision <= s.revision(); revision++ {
		if revision > c.after {
			c.want = append(c.want, s.model.changes(c.query, revision)...)
		}
		dueBy[fmt.Sprint("BOOKMARK ", revision)] = len(c.want)
	}
	var events []string
	for _, event := range append(c.got, drain(c.Watcher)...) {
		if !strings.HasPrefix(event, "BOOKMARK") {
			events = append(events, event)
		} else if due, ok := dueBy[event]; !ok || due != len(events) {
			s.t.Fatalf("%s came after %d events, not %d", event, len(events), due)
		}
	}
	if expired = slices.Contains(events, "ERROR 410"); expired {
		c.want = append(c.want[:min(len(events)-2, len(c.want))], "ERROR 410", "closed")
	}
	expect(s.t, events, c.want...)
	return expired
}

func TestCacheAgreesWithTheModel(t *testing.T) {
	for seed := range uint64(12) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				config, roomy := testConfig(), seed%3 != 0
				config.BookmarkInterval, config.History.Window = 2*time.Second, time.Hour
				if seed%2 == 0 {
					config.Indexes = []string{storage.FieldIndex("node")}
				}
				if !roomy {
					config.History.MaxEvents = 100
				}
				s := &simulation{fixture: start(t, config, 0), rng: rand.New(rand.NewPCG(seed, 0)), model: model{nil, {}}}
				for range 300 {
					pick(s.rng, s.write, s.write, s.list, s.list, s.open, func() {
						time.Sleep(time.Second)
						for _, c := range s.clients {
							if !c.slow || s.rng.IntN(10) == 0 {
								if c.got = append(c.got, drain(c.Watcher)...); slices.Contains(c.got, "closed") {
									c.got = c.got[:len(c.got)-1]
								}
							}
						}
					})()
				}
				expired := 0
				for _, c := range s.clients {
					if s.check(c) {
						expired++
					}
				}
				if roomy == (expired > 0) || s.Stats().Indexes == len(config.Indexes) {
					t.Errorf("%d watches expired with roomy=%t, and %d indexes were built", expired, roomy, s.Stats().Indexes)
				}
			})
		})
	}
}
