package fanout

import (
	"errors"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/memory"
	"github.com/crowsnest/crowsnest/watchcache/internal/entry"
	"github.com/crowsnest/crowsnest/watchcache/internal/history"
	"github.com/crowsnest/crowsnest/watchcache/internal/selector"
	"github.com/crowsnest/crowsnest/watchcache/internal/things"
)

// candidates adds a watcher for each selector, and counts the groups that dispatch looks at for the event.
func candidates(t *testing.T, declared []string, selectors []*selector.Selector, ev *history.Event) int {
	x := newWatcherIndex(things.Prefix, selector.Declared(declared))
	watchers := make([]Watcher, len(selectors))
	for i, s := range selectors {
		watchers[i].selector = s
		x.add(&watchers[i], s.Identity())
	}
	found := len(x.find(nil, ev))
	for i := range watchers {
		x.remove(&watchers[i])
	}
	expect.Equal(t, "groups and scopes left behind", len(x.groups)+len(x.scopes), 0)
	return found
}

// numbered returns n selectors. The number takes the place of # in the key and the label.
func numbered(t *testing.T, n int, key, label string) (all []*selector.Selector) {
	for i := range n {
		number := strings.NewReplacer("#", strconv.Itoa(i))
		all = append(all, things.Selector(t, things.Prefix+number.Replace(key), number.Replace(label)))
	}
	return all
}

func entryOf(t *testing.T, o *things.Thing) *entry.Entry {
	return things.Entry(t, entry.NewFactory(things.Config(), memory.NewBudget(1).Track(nil), nil), o, 2)
}

// Each flood is of selectors that are cheap one by one, and that one object satisfies all at once.
func TestAFloodOfSelectorsCostsDispatchLittle(t *testing.T) {
	const flood = 500
	o := things.New("ns/a", "")
	o.Labels = things.ManyLabels(flood)
	for label, most := range map[string]int{
		"!x#": maxBucketWeight + 1, "a0=0,!x#": maxBucketWeight/2 + 1, "a0 in (0,x#)": maxBucketWeight + 1, "a#=#": maxScopeAttributes + maxBucketWeight + 1,
	} {
		expect.AtMost(t, label, candidates(t, nil, numbered(t, flood, "", label), &history.Event{After: entryOf(t, o)}), most)
	}
}

func TestADeclaredAttributeAlwaysTellsWatchersApart(t *testing.T) {
	selectors := append(numbered(t, maxScopeAttributes, "", "junk#=1"), numbered(t, 100, "", "job=#")...)
	expect.Equal(t, "candidates", candidates(t, []string{"l:job"}, selectors, &history.Event{After: entryOf(t, things.New("ns/a", "job=7"))}), 1)
}

func TestAnEventIsOfferedToFewOfManySelectors(t *testing.T) {
	selectors := slices.Concat(numbered(t, 300, "ns/", "app=web,job=#"), numbered(t, 300, "ns#/", "app=web"), numbered(t, 300, "ns/#", ""))
	ev := &history.Event{Before: entryOf(t, things.New("ns/7", "app=web,job=7")), After: entryOf(t, things.New("ns/7", "app=web,job=8"))}
	if found := candidates(t, nil, selectors, ev); found < 3 || found > 5 {
		t.Errorf("%d groups are candidates", found)
	}
}

func TestAnUnreadableValueConcernsOnlyItsScope(t *testing.T) {
	ev := &history.Event{After: entry.NewUnreadable(things.Prefix+"ns7/x", 3, nil, errors.New("garbage"))}
	expect.Equal(t, "candidates", candidates(t, nil, numbered(t, 100, "ns#/", "a=1"), ev), 1)
}
