package cacher

import (
	"cmp"
	"slices"
	"time"

	"github.com/crowsnest/crowsnest/cacher/internal/session"
	"github.com/crowsnest/crowsnest/internal/clients"
	"github.com/crowsnest/crowsnest/internal/memory"
)

// State says how a resource is being served.
type State string

const (
	// StateUncached is a resource that the server's flags exclude from caching.
	StateUncached State = "Uncached"
	// StateFilling is a cache before its first fill, and StateRebuilding one before a later fill.
	StateFilling    State = "Filling"
	StateRebuilding State = "Rebuilding"
	// StateReady is a cache that follows its store, on a watch that the store has confirmed.
	StateReady State = "Ready"
	// StateResuming is a cache whose watch of its store has broken. Its watches stay open.
	StateResuming State = "Resuming"
	// StateLagging is a cache that has been waited for in vain, or cannot learn its store's revision.
	StateLagging State = "Lagging"
)

var states = map[session.State]State{
	session.Filling: StateFilling, session.Rebuilding: StateRebuilding, session.Ready: StateReady, session.Resuming: StateResuming, session.Lagging: StateLagging,
}

// Status describes a Cacher at one moment.
type Status struct {
	Summary   Summary          `json:"summary"`
	Memory    MemoryStatus     `json:"memory"`
	Resources []ResourceStatus `json:"resources"`
	// Clients are the twenty heaviest users, heaviest first. Without [Install] there are none, and WhyNoClients says so.
	Clients      []ClientStatus `json:"clients"`
	WhyNoClients string         `json:"whyNoClients,omitempty"`
}

// MemoryStatus is in bytes. Budget bounds all the others but Entries and Decoded, together.
type MemoryStatus struct {
	Budget  int64 `json:"budget,omitempty"`
	Entries int64 `json:"entries"`
	History int64 `json:"history"`
	Decoded int64 `json:"decoded"`
	Frames  int64 `json:"frames"`
	Shared  int64 `json:"shared"`
	// Indexes are those that selectors caused, Snapshots the old ones that paged lists and starting
	// watches hold, and Incoming is values read from the store and not applied yet.
	Indexes   int64 `json:"indexes"`
	Snapshots int64 `json:"snapshots"`
	Incoming  int64 `json:"incoming"`
}

// budgeted is the part that the budget bounds.
func (m MemoryStatus) budgeted() int64 {
	return m.History + m.Frames + m.Shared + m.Indexes + m.Snapshots + m.Incoming
}

// ResourceStatus describes one store. A custom resource has one for each version, and so may another cached
// resource that is served in several versions.
type ResourceStatus struct {
	Group    string `json:"group"`
	Resource string `json:"resource"`
	// Version is the one that a custom resource's store serves, and for others the one written to
	// etcd. It is empty if the storage configuration has no EncodeVersioner to tell.
	Version string `json:"version"`
	State   State  `json:"state"`
	// Cause is why the cache is not Ready.
	Cause string `json:"cause,omitempty"`
	// Reduced says what the store has to do without, and why.
	Reduced  string `json:"reduced,omitempty"`
	Rebuilds int64  `json:"rebuilds"`
	// ListsShared is set once a list has been served from shared bytes. Otherwise WhyNotShared is.
	ListsShared  bool   `json:"listsShared"`
	WhyNotShared string `json:"whyNotShared,omitempty"`
	// SharingStopped is set once shared bytes have been found to differ from the encoder's.
	SharingStopped bool `json:"sharingStopped,omitempty"`

	Revision int64 `json:"revision"`
	// HistoryFloor is the oldest revision that a watch can resume from without a backfill.
	HistoryFloor  int64 `json:"historyFloor"`
	HistoryEvents int   `json:"historyEvents"`

	// Objects are those in the cache.
	Objects int `json:"objects"`
	// StoredObjects are those in the store, and nil if that is not known, as during a fill. For an uncached
	// resource they are the last count, made at CountedAt by [Cacher.StatusHandler] or for the server's metrics.
	StoredObjects *int64    `json:"storedObjects,omitempty"`
	CountedAt     time.Time `json:"countedAt,omitzero"`
	// StoredBytes is the size of the cached objects' values in etcd. Over a backend it is an estimate.
	StoredBytes int64 `json:"storedBytes,omitempty"`
	Unreadable  int   `json:"unreadable"`
	// UnreadableKeys are the first ten.
	UnreadableKeys []string `json:"unreadableKeys,omitempty"`
	Indexes        int      `json:"indexes"`
	// Watchers counts all, and LaggingWatchers those that are catching up after a full channel.
	Watchers        int `json:"watchers"`
	LaggingWatchers int `json:"laggingWatchers"`

	Memory MemoryStatus `json:"memory"`
}

// memoryOf takes 0 for the budget of a single resource.
func memoryOf(u memory.Usage, budget int64) MemoryStatus {
	return MemoryStatus{budget, u[memory.Entries], u[memory.History], u[memory.Decoded], u[memory.Frames], u[memory.Shared], u[memory.Indexes], u[memory.Snapshots], u[memory.Incoming]}
}

// ClientLoad is what was asked of the server in the last five minutes. It counts the HTTP lists, watches
// and writes that were authorized and admitted by priority and fairness, of any resource.
type ClientLoad struct {
	// Lists includes watches with sendInitialEvents.
	Lists int64 `json:"lists"`
	// Bytes is what lists and watches were sent, after compression. Websockets are not counted.
	Bytes int64 `json:"bytes"`
	// Watches are those that are open now.
	Watches int64 `json:"watches"`
	// Refusals are the lists and watches that were answered with status 429.
	Refusals int64 `json:"refusals"`
	// Writes are the requests to create, update, patch or delete, whatever their answer.
	Writes int64 `json:"writes"`
}

// ClientStatus is one user's load, over all its user agents and resources. In its strings, whatever
// is not printable is written as a Go escape.
type ClientStatus struct {
	User string `json:"user"`
	ClientLoad
	// Uses are the five heaviest parts of that load.
	Uses []ClientUse `json:"uses"`
}

// ClientUse is a user's load on one resource, with one user agent.
type ClientUse struct {
	UserAgent string `json:"userAgent"`
	// Resource includes the group, as in "deployments.apps".
	Resource string `json:"resource"`
	ClientLoad
}

// heaviestClients returns the users who load the server most.
func heaviestClients(table *clients.Table) []ClientStatus {
	const maxUsers, maxUses = 20, 5
	heaviest := []ClientStatus{}
	for _, user := range table.Heaviest(maxUsers, maxUses) {
		client := ClientStatus{User: user.Name, ClientLoad: ClientLoad(user.Counts), Uses: []ClientUse{}}
		for _, use := range user.Uses {
			client.Uses = append(client.Uses, ClientUse{UserAgent: use.Agent, Resource: use.Resource, ClientLoad: ClientLoad(use.Counts)})
		}
		heaviest = append(heaviest, client)
	}
	return heaviest
}

// Status returns a summary, the state of every resource, ordered by group, name and version, and the
// heaviest clients. It asks nothing of the store, and causes no garbage collection.
func (c *Cacher) Status() Status {
	all := Status{Resources: []ResourceStatus{}, Clients: []ClientStatus{}, WhyNoClients: c.server.whyNoFilter()}
	if all.WhyNoClients == "" {
		all.Clients = heaviestClients(c.server.clients)
	}
	var total memory.Usage
	for _, r := range c.all() {
		resource := ResourceStatus{State: StateUncached, WhyNotShared: "the resource is not cached"}
		switch s := r.Storage.(type) {
		case *cached:
			st := s.sessions.Status()
			resource = ResourceStatus{
				State: states[st.State], Cause: st.Cause, Reduced: st.Reduced, Rebuilds: st.Rebuilds,
				SharingStopped: s.shared.Distrusted(), WhyNotShared: s.shared.WhyNotShared(),
				Revision: st.Revision, HistoryFloor: st.HistoryFloor, HistoryEvents: st.HistoryEvents,
				Objects: st.Entries, StoredBytes: st.StoredBytes, Unreadable: st.Unreadable, UnreadableKeys: st.UnreadableKeys, Indexes: st.Indexes,
				Watchers: st.Starting + st.Live + st.Lagging, LaggingWatchers: st.Lagging, Memory: memoryOf(st.Memory, 0),
			}
			if st.State != session.Filling && st.State != session.Rebuilding {
				resource.StoredObjects = new(int64(st.Entries))
			}
			total.Add(st.Memory)
		case *uncached:
			resource.StoredObjects, resource.CountedAt = s.count.get()
			if cause := s.WhyNoCompaction(); cause != nil {
				resource.Reduced = session.NoCompaction + ": " + cause.Error()
			}
		}
		if !c.settings.SharedBytes {
			resource.WhyNotShared = "shared bytes are turned off"
		}
		resource.WhyNotShared = cmp.Or(all.WhyNoClients, resource.WhyNotShared)
		resource.Group, resource.Resource, resource.Version, resource.ListsShared = r.name.Group, r.name.Resource, r.version, resource.WhyNotShared == ""
		all.Resources = append(all.Resources, resource)
	}
	slices.SortStableFunc(all.Resources, func(a, b ResourceStatus) int {
		return cmp.Or(cmp.Compare(a.Group, b.Group), cmp.Compare(a.Resource, b.Resource), cmp.Compare(a.Version, b.Version))
	})
	// Events have a store in each of two API groups, with the same objects and nothing of their own to report.
	all.Resources = slices.CompactFunc(all.Resources, func(a, b ResourceStatus) bool {
		return a.State == StateUncached && b.State == StateUncached && a.name() == b.name() && a.Version == b.Version
	})
	all.Memory = memoryOf(total, c.budget.Limit())
	all.Summary = summarize(all, c.meter.Read(), c.settings.MemoryBudget)
	return all
}
