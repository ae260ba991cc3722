package cacher

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/crowsnest/crowsnest/internal/clients"
)

// The brief view has at most so many clients, and so many resources for their size alone. A resource is
// large if it takes largeBytes in the store or in memory.
const (
	maxBriefClients   = 5
	maxLargeResources = 5
	largeBytes        = 1 << 20
)

func (r ResourceStatus) name() string {
	return schema.GroupResource{Group: r.Group, Resource: r.Resource}.String()
}

// mergeStores makes one row of the stores that a reader could not tell apart, such as those of a built-in
// resource that is served in two versions. They have the same objects, but their own memory and watchers.
func mergeStores(sorted []ResourceStatus) (merged []ResourceStatus) {
	for _, r := range sorted {
		last := len(merged) - 1
		if last < 0 || merged[last].name() != r.name() || merged[last].Version != r.Version || merged[last].State != r.State {
			merged = append(merged, r)
			continue
		}
		m := &merged[last]
		if r.Revision > m.Revision {
			m.Revision, m.StoredObjects, m.StoredBytes = r.Revision, r.StoredObjects, r.StoredBytes
		}
		m.Unreadable, m.SharingStopped, m.Reduced = max(m.Unreadable, r.Unreadable), m.SharingStopped || r.SharingStopped, cmp.Or(m.Reduced, r.Reduced)
		m.Memory.Entries += r.Memory.Entries
		m.Watchers += r.Watchers
		m.LaggingWatchers += r.LaggingWatchers
		m.Rebuilds += r.Rebuilds
	}
	return merged
}

// notable returns the resources that are unwell or have a slow watcher, and then the largest.
func notable(resources []ResourceStatus) []ResourceStatus {
	size := func(r ResourceStatus) int64 { return max(r.StoredBytes, r.Memory.Entries) }
	var unwell, large []ResourceStatus
	for _, r := range resources {
		switch {
		case len(r.problems()) > 0 || r.LaggingWatchers > 0:
			unwell = append(unwell, r)
		case size(r) >= largeBytes:
			large = append(large, r)
		}
	}
	slices.SortStableFunc(large, func(a, b ResourceStatus) int { return cmp.Compare(size(b), size(a)) })
	return append(unwell, large[:min(len(large), maxLargeResources)]...)
}

func resourceTable(resources []ResourceStatus, now time.Time) table {
	if len(resources) == 0 {
		return nil
	}
	t := table{{"RESOURCE", "VERSION", "STATE", "OBJECTS", "STORED", "HELD", "WATCHERS", "REBUILDS", "REVISION"}}
	for _, r := range resources {
		stored, held, watchers, rebuilds, revision := byteCount(r.StoredBytes), byteCount(r.Memory.Entries), strconv.Itoa(r.Watchers), count(r.Rebuilds), count(r.Revision)
		if r.LaggingWatchers > 0 {
			watchers += fmt.Sprintf(" (%d lagging)", r.LaggingWatchers)
		}
		switch r.State {
		case StateUncached:
			stored, held, watchers, rebuilds, revision = "-", "-", "-", "-", "-"
		case StateFilling, StateRebuilding:
			stored, held, revision = "-", "-", "-"
		}
		t = append(t, []string{r.name(), cmp.Or(r.Version, "-"), string(r.State), r.objectCount(now), stored, held, watchers, rebuilds, revision})
	}
	return t
}

func (r ResourceStatus) objectCount(now time.Time) string {
	switch {
	case r.StoredObjects == nil:
		return "not counted"
	case r.CountedAt.IsZero() || now.Sub(r.CountedAt) <= countInterval:
		return count(*r.StoredObjects)
	}
	return fmt.Sprintf("%d (counted %s ago)", *r.StoredObjects, duration.HumanDuration(now.Sub(r.CountedAt)))
}

// noteTable gives each note once, since many hold for every resource. Trouble comes first. Why a resource
// has no shared bytes is mostly no trouble, and is then given only with all.
func noteTable(resources []ResourceStatus, all bool) table {
	var notes groups
	fullName := func(r ResourceStatus) string { return strings.TrimSuffix(r.name()+"/"+r.Version, "/") }
	for _, noteOf := range []func(ResourceStatus) (label, text string){
		func(r ResourceStatus) (string, string) { return string(r.State), r.Cause },
		func(r ResourceStatus) (string, string) {
			return fmt.Sprintf("%d unreadable", r.Unreadable), strings.Join(r.UnreadableKeys, ", ")
		},
		func(r ResourceStatus) (string, string) { return "Reduced", r.Reduced },
		func(r ResourceStatus) (string, string) {
			if !all && !r.SharingStopped {
				return "", ""
			}
			return "Shared bytes are not in use", r.WhyNotShared
		},
	} {
		for _, r := range resources {
			if label, text := noteOf(r); text != "" {
				// Causes quote keys, and what webhooks have answered.
				notes.add(label+": "+clients.Printable(text), fullName(r))
			}
		}
	}
	if len(notes) == 0 {
		return nil
	}
	distinct := len(slices.CompactFunc(slices.Clone(resources), func(a, b ResourceStatus) bool { return fullName(a) == fullName(b) }))
	t := table{{"RESOURCE", "NOTE"}}
	for _, note := range notes {
		names := firstFew(note.names)
		if len(note.names) == distinct && distinct > 1 {
			names = []string{"(all)"}
		}
		for _, name := range names {
			t = append(t, []string{name, note.text})
		}
	}
	return t
}

// memoryTable has the fields under their names in JSON.
func memoryTable(m MemoryStatus) table {
	return table{
		{"MEMORY", "SIZE"},
		{"entries", byteCount(m.Entries)},
		{"history", byteCount(m.History)},
		{"decoded", byteCount(m.Decoded)},
		{"frames", byteCount(m.Frames)},
		{"shared", byteCount(m.Shared)},
		{"indexes", byteCount(m.Indexes)},
		{"snapshots", byteCount(m.Snapshots)},
		{"incoming", byteCount(m.Incoming)},
		{"budget", byteCount(m.Budget)},
	}
}

// clientTable has a row for each user, with its totals and the names of its heaviest use.
func clientTable(users []ClientStatus, whyNone string) table {
	var rows table
	for _, c := range users {
		var heaviest ClientUse
		if len(c.Uses) > 0 {
			heaviest = c.Uses[0]
		}
		rows = append(rows, clientRow(c.User, c.ClientLoad, heaviest.Resource, heaviest.UserAgent))
	}
	return withClientHeadings(rows, "TOP RESOURCE", whyNone)
}

// clientUseTable has a row for each use, under its user's totals if those are more.
func clientUseTable(status Status) table {
	var rows table
	for _, c := range status.Clients {
		if len(c.Uses) != 1 || c.Uses[0].ClientLoad != c.ClientLoad {
			rows = append(rows, clientRow(c.User, c.ClientLoad, "(all)", "(all)"))
		}
		for _, use := range c.Uses {
			rows = append(rows, clientRow(c.User, use.ClientLoad, use.Resource, use.UserAgent))
		}
	}
	return withClientHeadings(rows, "RESOURCE", status.WhyNoClients)
}

func withClientHeadings(rows table, resource, whyNone string) table {
	switch {
	case whyNone != "":
		return table{{"Clients are not counted: " + whyNone + "."}}
	case len(rows) == 0:
		return table{{fmt.Sprintf("No client has listed, watched or written in the last %d minutes.", clients.Minutes)}}
	}
	return append(table{{fmt.Sprintf("USER (LAST %d MIN)", clients.Minutes), "LISTS", "WRITES", "BYTES", "WATCHES", "REFUSALS", resource, "USER AGENT"}}, rows...)
}

func clientRow(user string, l ClientLoad, resource, agent string) []string {
	return []string{cmp.Or(user, "-"), count(l.Lists), count(l.Writes), byteCount(l.Bytes), count(l.Watches), count(l.Refusals), cmp.Or(resource, "-"), cmp.Or(agent, "-")}
}
