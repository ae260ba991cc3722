package cacher

import (
	"cmp"
	"encoding/json"
	"net/http"
	"slices"
)

// StatusPath is where to mount StatusHandler. On the server's NonGoRestfulMux it lies behind the
// server's own authentication and authorization, as a non-resource URL.
const StatusPath = "/debug/crowsnest"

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
}

// MemoryStatus is in bytes. Budget bounds History, Decoded, Frames and Shared together.
type MemoryStatus struct {
	Budget  int64 `json:"budget,omitempty"`
	Entries int64 `json:"entries"`
	History int64 `json:"history"`
	Decoded int64 `json:"decoded"`
	Frames  int64 `json:"frames"`
	Shared  int64 `json:"shared"`
}

// ResourceStatus describes one store. A custom resource has one for each version.
type ResourceStatus struct {
	Group    string `json:"group"`
	Resource string `json:"resource"`
	State    State  `json:"state"`
	// Cause is why the cache is not Ready.
	Cause string `json:"cause,omitempty"`
	// Reduced says what the cache does without on this etcd, and why.
	Reduced  string `json:"reduced,omitempty"`
	Rebuilds int64  `json:"rebuilds"`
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

// Status returns the state of every resource, ordered by group and name.
func (c *Cacher) Status() Status {
	status := Status{Memory: MemoryStatus{Budget: c.settings.MemoryBudget}, Resources: []ResourceStatus{}}
	for _, r := range c.all() {
		resource := ResourceStatus{State: StateUncached}
		if s, cached := r.Storage.(*store); cached {
			resource = s.status()
			resource.SharingStopped = s.shared.Distrusted()
		}
		resource.Group, resource.Resource = r.name.Group, r.name.Resource
		status.Resources = append(status.Resources, resource)
		status.Memory.Entries += resource.Memory.Entries
		status.Memory.History += resource.Memory.History
		status.Memory.Decoded += resource.Memory.Decoded
		status.Memory.Frames += resource.Memory.Frames
		status.Memory.Shared += resource.Memory.Shared
	}
	slices.SortStableFunc(status.Resources, func(a, b ResourceStatus) int {
		return cmp.Or(cmp.Compare(a.Group, b.Group), cmp.Compare(a.Resource, b.Resource))
	})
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
		Memory:          MemoryStatus{Entries: stats.EntryBytes, History: stats.HistoryBytes, Decoded: stats.DecodedBytes, Frames: stats.FrameBytes, Shared: stats.SharedBytes},
	}
	for _, e := range unreadable(session.cache, "", maxStatusKeys) {
		status.UnreadableKeys = append(status.UnreadableKeys, e.Key())
	}
	var cause error
	if status.State, cause = session.state(); cause != nil {
		status.Cause = cause.Error()
	}
	if cause := session.feed.WhyNoProgress(); cause != nil {
		status.Reduced = "consistent reads go to etcd, and there is no watch-list or backfill: " + cause.Error()
	}
	return status
}

// StatusHandler serves Status as JSON. It does no authorization of its own; see StatusPath.
func (c *Cacher) StatusHandler() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if req.Method != http.MethodGet && req.Method != http.MethodHead {
			w.Header().Set("Allow", "GET, HEAD")
			http.Error(w, "the status view is read-only", http.StatusMethodNotAllowed)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("Cache-Control", "no-store")
		encoder := json.NewEncoder(w)
		encoder.SetIndent("", "  ")
		_ = encoder.Encode(c.Status()) // fails only if the client has left
	})
}
