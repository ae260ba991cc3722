package cacher

import (
	"cmp"
	"net/http"
	"slices"

	"github.com/crowsnest/crowsnest/cacher/internal/session"
	"github.com/crowsnest/crowsnest/cacher/internal/status"
	"github.com/crowsnest/crowsnest/internal/memory"
)

// StatusPath is where to mount StatusHandler. On the server's NonGoRestfulMux it lies behind the
// server's own authentication and authorization, as a non-resource URL.
const StatusPath = "/debug/crowsnest"

// These are the data of the status view.
type (
	Status         = status.Status
	MemoryStatus   = status.MemoryStatus
	ResourceStatus = status.ResourceStatus
	State          = status.State
	ClientStatus   = status.ClientStatus
	ClientLoad     = status.ClientLoad
	ClientUse      = status.ClientUse
)

// These are the states of a resource.
const (
	StateUncached   = status.StateUncached
	StateFilling    = status.StateFilling
	StateRebuilding = status.StateRebuilding
	StateReady      = status.StateReady
	StateResuming   = status.StateResuming
	StateLagging    = status.StateLagging
)

// StatusHandler serves Status as JSON. It serves tables for a terminal to a request that has the query
// format=text, or names text/plain first in its Accept header. It does no authorization of its own; see StatusPath.
func (c *Cacher) StatusHandler() http.Handler { return status.Handler(c.Status) }

// Status returns the state of every resource, ordered by group, name and version, and the heaviest clients.
func (c *Cacher) Status() Status {
	all := Status{Resources: []ResourceStatus{}, Clients: []ClientStatus{}, WhyNoClients: c.server.whyNoFilter()}
	if all.WhyNoClients == "" {
		all.Clients = status.Heaviest(c.server.clients)
	}
	var total memory.Usage
	for _, r := range c.all() {
		resource := ResourceStatus{State: StateUncached, WhyNotShared: "the resource is not cached"}
		switch s := r.Storage.(type) {
		case *cached:
			var usage memory.Usage
			resource, usage = s.sessions.Status()
			resource.SharingStopped, resource.WhyNotShared = s.shared.Distrusted(), s.shared.WhyNotShared()
			total.Add(usage)
		case *uncached:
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
	all.Memory = status.MemoryOf(total, c.budget.Limit())
	return all
}
