package cacher

import (
	"cmp"
	"slices"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/storage/storagebackend"
)

// maxStatusKeys bounds ResourceStatus.UnreadableKeys.
const maxStatusKeys = 10

// State says how a resource is being served.
type State string

const (
	// StateUncached is a resource that the server's flags exclude from caching.
	StateUncached State = "Uncached"
	// StateFilling is a cache before its first fill, and StateRebuilding one before a later fill.
	StateFilling    State = "Filling"
	StateRebuilding State = "Rebuilding"
	// StateReady is a cache that follows etcd, on a watch that etcd has confirmed.
	StateReady State = "Ready"
	// StateResuming is a cache whose stream from etcd has broken. Its watches stay open.
	StateResuming State = "Resuming"
	// StateLagging is a cache that has been waited for in vain, or cannot learn etcd's revision.
	StateLagging State = "Lagging"
)

// Status describes a Cacher at one moment.
type Status struct {
	Memory    MemoryStatus     `json:"memory"`
	Resources []ResourceStatus `json:"resources"`
	// Clients are the twenty heaviest users, heaviest first. Without [Install] there are none, and WhyNoClients says so.
	Clients      []ClientStatus `json:"clients"`
	WhyNoClients string         `json:"whyNoClients,omitempty"`
}

// MemoryStatus is in bytes. Budget bounds all the others but Entries, together.
type MemoryStatus struct {
	Budget  int64 `json:"budget,omitempty"`
	Entries int64 `json:"entries"`
	History int64 `json:"history"`
	Decoded int64 `json:"decoded"`
	Frames  int64 `json:"frames"`
	Shared  int64 `json:"shared"`
	// Indexes are those that selectors caused, Snapshots the old ones that paged lists and starting
	// watches hold, and Incoming is values read from etcd and not applied yet.
	Indexes   int64 `json:"indexes"`
	Snapshots int64 `json:"snapshots"`
	Incoming  int64 `json:"incoming"`
}

// ResourceStatus describes one store. A custom resource has one for each version.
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

	Objects    int `json:"objects"`
	Unreadable int `json:"unreadable"`
	// UnreadableKeys are the first ten.
	UnreadableKeys []string `json:"unreadableKeys,omitempty"`
	Indexes        int      `json:"indexes"`
	// Watchers counts all, and LaggingWatchers those that are catching up after a full channel.
	Watchers        int `json:"watchers"`
	LaggingWatchers int `json:"laggingWatchers"`

	Memory MemoryStatus `json:"memory"`
}

// Status returns the state of every resource, ordered by group, name and version, and the heaviest clients.
func (c *Cacher) Status() Status {
	status := Status{Memory: MemoryStatus{Budget: c.settings.MemoryBudget}, Resources: []ResourceStatus{}}
	for _, r := range c.all() {
		resource := ResourceStatus{State: StateUncached}
		s, cached := r.Storage.(*store)
		if cached {
			resource = s.status()
			resource.SharingStopped = s.shared.Distrusted()
		} else if u, ok := r.Storage.(*uncached); ok {
			resource.Reduced = reducedModes{noCompaction(u.Store)}.String()
		}
		resource.Group, resource.Resource, resource.Version = r.name.Group, r.name.Resource, r.version
		resource.WhyNotShared = c.whyNotShared(s)
		resource.ListsShared = resource.WhyNotShared == ""
		status.Resources = append(status.Resources, resource)
		status.Memory.Entries += resource.Memory.Entries
		status.Memory.History += resource.Memory.History
		status.Memory.Decoded += resource.Memory.Decoded
		status.Memory.Frames += resource.Memory.Frames
		status.Memory.Shared += resource.Memory.Shared
		status.Memory.Indexes += resource.Memory.Indexes
		status.Memory.Snapshots += resource.Memory.Snapshots
		status.Memory.Incoming += resource.Memory.Incoming
	}
	slices.SortStableFunc(status.Resources, func(a, b ResourceStatus) int {
		return cmp.Or(cmp.Compare(a.Group, b.Group), cmp.Compare(a.Resource, b.Resource), cmp.Compare(a.Version, b.Version))
	})
	status.Clients, status.WhyNoClients = c.heaviestClients()
	return status
}

func (s *store) status() ResourceStatus {
	st := s.state.Load()
	session := st.session
	if session == nil {
		status := ResourceStatus{State: StateFilling, Cause: st.why().Error(), Rebuilds: s.rebuilds.Load()}
		if st.filledOnce {
			status.State = StateRebuilding
		}
		return status
	}
	stats := session.cache.Stats()
	status := ResourceStatus{
		Rebuilds:        s.rebuilds.Load(),
		Revision:        stats.Revision,
		HistoryFloor:    stats.HistoryFloor,
		HistoryEvents:   stats.HistoryEvents,
		Objects:         stats.Entries,
		Unreadable:      stats.Unreadable,
		Indexes:         stats.Indexes,
		Watchers:        stats.Starting + stats.Live + stats.Lagging,
		LaggingWatchers: stats.Lagging,
		Memory: MemoryStatus{
			Entries: stats.EntryBytes, History: stats.HistoryBytes, Decoded: stats.DecodedBytes, Frames: stats.FrameBytes, Shared: stats.SharedBytes,
			Indexes: stats.IndexBytes, Snapshots: stats.SnapshotBytes, Incoming: stats.IncomingBytes,
		},
	}
	for _, e := range unreadable(session.cache, "", maxStatusKeys) {
		status.UnreadableKeys = append(status.UnreadableKeys, e.Key())
	}
	var cause error
	if status.State, cause = session.state(); cause != nil {
		status.Cause = cause.Error()
	}
	status.Reduced = session.reduced.String()
	return status
}

// whyNotShared takes nil for a resource without a cache.
func (c *Cacher) whyNotShared(s *store) string {
	switch noFilter := c.whyNoFilter(); {
	case noFilter != "":
		return noFilter
	case !c.settings.SharedBytes:
		return "shared bytes are turned off"
	case s == nil:
		return "the resource is not cached"
	}
	return s.shared.WhyNotShared()
}

// whyNoFilter says why Crowsnest sees nothing of the server's HTTP requests, if that is so.
func (c *Cacher) whyNoFilter() string {
	switch {
	case c.installation == nil:
		return "the server does not use cacher.Install"
	case c.installation.bypassed.Load():
		return "requests bypass the filter of cacher.Install"
	}
	return ""
}

// versionOf returns ResourceStatus.Version. Only a custom resource's empty object knows its own.
func versionOf(r *Resource, config *storagebackend.ConfigForResource) string {
	if r.New == nil {
		return ""
	}
	object := r.New()
	if version := object.GetObjectKind().GroupVersionKind().Version; version != "" || config.EncodeVersioner == nil {
		return version
	}
	stored, _ := config.EncodeVersioner.KindForGroupVersionKinds([]schema.GroupVersionKind{{Group: r.name.Group, Version: runtime.APIVersionInternal}})
	return stored.Version
}
