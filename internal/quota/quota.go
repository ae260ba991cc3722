// Package quota shares a limited number of places, for watches or streams, among the users of a server.
package quota

import (
	"context"
	"fmt"
	"slices"
	"sync"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/endpoints/request"
)

// heldPerFree is how many places a user may hold for each one that stays free. One user can
// thus take three quarters of all, the next three quarters of the rest, and so on.
const heldPerFree = 3

// Client is who asks for a place.
type Client struct {
	// name is empty on a server that does not authenticate. Only the total can apply there.
	name   string
	exempt bool
}

// ClientOf returns the client behind a context. Administrators, the server's loopback client and
// callers in the process are exempt: their places count, but they are never refused one.
func ClientOf(ctx context.Context) Client {
	u, ok := request.UserFrom(ctx)
	if !ok {
		_, overHTTP := request.RequestInfoFrom(ctx)
		return Client{exempt: !overHTTP}
	}
	return Client{name: u.GetName(), exempt: Privileged(ctx)}
}

// Privileged reports whether a request is an administrator's, or the server's loopback client's.
func Privileged(ctx context.Context) bool {
	u, ok := request.UserFrom(ctx)
	return ok && (u.GetName() == user.APIServerUser || slices.Contains(u.GetGroups(), user.SystemPrivilegedGroup))
}

// Quota counts the places that are taken. It is safe for concurrent use.
type Quota struct {
	limit       int
	owner, unit string

	mu    sync.Mutex // guards the fields below
	taken int
	held  map[Client]int
}

// New returns a quota whose refusals read "<owner> has reached its limit of <limit> <unit>".
func New(limit int, owner, unit string) *Quota {
	return &Quota{limit: limit, owner: owner, unit: unit, held: map[Client]int{}}
}

// Take gives the client a place, or returns a 429 that names the limit.
func (q *Quota) Take(c Client) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch free := q.limit - q.taken; {
	case c.exempt:
	case free <= 0:
		return apierrors.NewTooManyRequests(fmt.Sprintf("%s has reached its limit of %d %s", q.owner, q.limit, q.unit), 1)
	case c.name != "" && (q.held[c]+heldPerFree-1)/heldPerFree >= free:
		return apierrors.NewTooManyRequests(fmt.Sprintf("%s has a limit of %d %s, of which user %q holds %d; the rest is kept for other users",
			q.owner, q.limit, q.unit, c.name, q.held[c]), 1)
	}
	q.taken++
	q.held[c]++
	return nil
}

// Return gives back a place that the client took.
func (q *Quota) Return(c Client) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.taken--
	if q.held[c]--; q.held[c] == 0 {
		delete(q.held, c)
	}
}

// Taken is the number of places in use.
func (q *Quota) Taken() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.taken
}
