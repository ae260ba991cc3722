package cacher

import (
	"fmt"
	"testing"

	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/memory"
)

func TestSummaryNamesProblems(t *testing.T) {
	var outage []ResourceStatus
	for i := range 10 {
		outage = append(outage, ResourceStatus{Resource: fmt.Sprint("r", i), State: StateResuming})
	}
	for name, c := range map[string]struct {
		resources    []ResourceStatus
		whyNoClients string
		process      memory.Process
		want         []string
	}{
		"what is no problem": {
			resources: []ResourceStatus{
				{Resource: "events", State: StateUncached},
				{Resource: "pods", State: StateReady, Reduced: "old etcd", WhyNotShared: "unused", Rebuilds: 1, LaggingWatchers: 1},
			},
			whyNoClients: "the server does not use cacher.Install",
			process:      memory.Process{InUse: 90, Runtime: 100, Resident: 100, GoMemLimit: 100, ContainerLimit: 100},
		},
		"each kind": {
			resources: []ResourceStatus{
				{Resource: "a", Version: "v1", State: StateFilling}, {Resource: "a", Version: "v2", State: StateFilling},
				{Resource: "b", State: StateLagging, Unreadable: 1}, {Resource: "c", State: StateReady, SharingStopped: true}, {Resource: "d", State: StateRebuilding},
			},
			want: []string{"filling: a", "lagging: b", "unreadable objects: b", "sharing stopped: c", "rebuilding: d"},
		},
		"an outage":         {resources: outage, want: []string{"resuming: r0, r1, r2, (7 more)"}},
		"a bypassed filter": {whyNoClients: filterBypassed, want: []string{filterBypassed}},
		"near GOMEMLIMIT":   {process: memory.Process{InUse: 91, GoMemLimit: 100}, want: []string{"short of memory: 91B in use, and GOMEMLIMIT is 100B"}},
		"room for garbage":  {process: memory.Process{InUse: 45, ContainerLimit: 100}},
		"no room for garbage": {
			process: memory.Process{InUse: 46, ContainerLimit: 100},
			want:    []string{"short of memory: 46B in use, and no GOMEMLIMIT keeps garbage within the container's 100B"},
		},
		"GOMEMLIMIT above the container": {
			process: memory.Process{InUse: 46, GoMemLimit: 500, ContainerLimit: 100},
			want:    []string{"short of memory: 46B in use, and no GOMEMLIMIT keeps garbage within the container's 100B"},
		},
	} {
		got := summarize(Status{Resources: c.resources, WhyNoClients: c.whyNoClients}, c.process, 0)
		expect.Equal(t, name, got.Problems, c.want)
		expect.Equal(t, name+", healthy", got.Healthy, c.want == nil)
	}
}

func TestSummaryCountsAStoredObjectOnce(t *testing.T) {
	got := summarize(Status{Memory: MemoryStatus{Entries: 700}, Resources: []ResourceStatus{
		{Resource: "events", State: StateUncached, StoredObjects: new(int64(995))},
		{Resource: "crates", State: StateReady, Objects: 1, StoredBytes: 50},
		{Group: "x.io", Resource: "crates", Version: "v1", State: StateReady, Objects: 10, StoredBytes: 1000},
		{Group: "x.io", Resource: "crates", Version: "v2", State: StateReady, Objects: 10, StoredBytes: 1000},
		{Group: "x.io", Resource: "crates", Version: "v3", State: StateFilling},
	}}, memory.Process{}, 0)
	expect.Equal(t, "caches, objects, stored and held", []int64{int64(got.Caches), got.Objects, got.StoredBytes, got.HeldBytes}, []int64{4, 11, 1050, 700})
}

func TestAdviceCoversObjectsThatNoCollectionHasSeen(t *testing.T) {
	expect.AtMost(t, "the objects, against the limit", 3<<30, summarize(Status{Memory: MemoryStatus{Entries: 2 << 30}}, memory.Process{}, 0).Advice.GoMemLimit)
}

func TestAdviceKeepsABudgetThatWasSet(t *testing.T) {
	expect.Equal(t, "a set budget", cacherWith(t, WithMemoryBudget(5<<30)).Status().Summary.Advice.Budget, 5<<30)
	advice := cacherWith(t).Status().Summary.Advice
	expect.Equal(t, "the default", advice.Budget, advice.GoMemLimit/4)
}
