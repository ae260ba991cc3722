package cacher

import "github.com/crowsnest/crowsnest/internal/clients"

const (
	// maxStatusUsers bounds Status.Clients, and maxStatusUses each ClientStatus.Uses.
	maxStatusUsers = 20
	maxStatusUses  = 5
)

// ClientLoad is what was asked of the server in the last five minutes. It counts the HTTP lists and
// watches that were authorized and admitted by priority and fairness, of any resource.
type ClientLoad struct {
	// Lists includes watches with sendInitialEvents.
	Lists int64 `json:"lists"`
	// Bytes is what lists and watches were sent, after compression. Websockets are not counted.
	Bytes int64 `json:"bytes"`
	// Watches are those that are open now.
	Watches int64 `json:"watches"`
	// Refusals are answers with status 429.
	Refusals int64 `json:"refusals"`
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

// heaviestClients returns them, or why they are unknown.
func (c *Cacher) heaviestClients() (heaviest []ClientStatus, unknown string) {
	heaviest = []ClientStatus{}
	if why := c.whyNoFilter(); why != "" {
		return heaviest, why
	}
	for _, user := range c.clients.Heaviest(maxStatusUsers, maxStatusUses) {
		status := ClientStatus{User: user.Name, ClientLoad: loadOf(user.Counts), Uses: []ClientUse{}}
		for _, use := range user.Uses {
			status.Uses = append(status.Uses, ClientUse{UserAgent: use.Agent, Resource: use.Resource, ClientLoad: loadOf(use.Counts)})
		}
		heaviest = append(heaviest, status)
	}
	return heaviest, ""
}

func loadOf(c clients.Counts) ClientLoad {
	return ClientLoad{Lists: c.Lists, Bytes: c.Bytes, Watches: c.Watches, Refusals: c.Refusals}
}
