package share

import (
	"context"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/endpoints/request"

	"github.com/crowsnest/crowsnest/internal/upstream"
)

// Filtered reports whether a request has come through the filter. No other is taken, or draws on the bound.
func Filtered(ctx context.Context) bool {
	x := exchangeFrom(ctx)
	return x != nil && x.loan != nil
}

// Hold waits until the request may hold that many more bytes until it ends.
func (r *Resource) Hold(ctx context.Context, bytes int64) error {
	if !Filtered(ctx) || IsLoopback(ctx) {
		return nil
	}
	granted, giveUp := exchangeFrom(ctx).loan.Grow(bytes)
	if granted == nil {
		return nil
	}
	defer giveUp()
	r.metrics.ListWaits()
	// The client is to hear why, before the server's timeout says only that time is up.
	var overdue <-chan time.Time
	if deadline, ok := ctx.Deadline(); ok {
		overdue = time.After(time.Until(deadline) * 19 / 20)
	}
	select {
	case <-granted:
		return nil
	case <-overdue:
	case <-ctx.Done():
	}
	return apierrors.NewTimeoutError(fmt.Sprintf("this list of %s has to be held in memory whole, and waited in vain for other such lists to end; ask for it in pages", r.metrics), 1)
}

// HoldDecoded is Hold for objects of that weight, which the server is to encode all at once.
func (r *Resource) HoldDecoded(ctx context.Context, weight int64) error {
	if !Filtered(ctx) {
		return nil
	}
	return r.Hold(ctx, weight*exchangeFrom(ctx).bloat())
}

func (x *exchange) bloat() int64 { return int64(upstream.Bloat(x.req)) }

// IsLoopback is for requests that never wait, as the one whose turn it is may be waiting for them.
func IsLoopback(ctx context.Context) bool {
	u, ok := request.UserFrom(ctx)
	return ok && u.GetName() == user.APIServerUser
}
