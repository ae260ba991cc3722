package share

import (
	"context"
	"fmt"
	"math"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/endpoints/request"

	"github.com/crowsnest/crowsnest/internal/upstream"
)

// Filtered reports whether a request has come through the filter. No other is taken, or draws on the bound.
func Filtered(ctx context.Context) bool {
	x := exchangeFrom(ctx)
	return x != nil && x.socket != nil
}

// hold waits until the request may hold that many more bytes until it ends.
func (r *Resource) hold(ctx context.Context, bytes int64) error {
	if !Filtered(ctx) || IsLoopback(ctx) {
		return nil
	}
	granted, giveUp := exchangeFrom(ctx).socket.loan.Grow(bytes)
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
	return apierrors.NewTimeoutError(fmt.Sprintf("these %s have to be held in memory all at once, and other such requests left no room in time; try again, or select fewer", r.metrics), 1)
}

// TryHold reports whether the request may hold that many more bytes without waiting.
func TryHold(ctx context.Context, bytes int64) bool {
	return IsLoopback(ctx) || exchangeFrom(ctx).socket.loan.TryGrow(bytes)
}

// AwaitTurn takes back what TryHold has granted, and waits until the request may hold any amount.
func (r *Resource) AwaitTurn(ctx context.Context, granted int64) error {
	exchangeFrom(ctx).socket.loan.Shrink(granted)
	return r.hold(ctx, math.MaxInt64/4)
}

// HoldDecoded waits for the memory that the server needs to encode objects of that weight all at once.
func (r *Resource) HoldDecoded(ctx context.Context, weight int64) error {
	if !Filtered(ctx) {
		return nil
	}
	return r.hold(ctx, weight*exchangeFrom(ctx).memoryFactor())
}

func (x *exchange) memoryFactor() int64 { return int64(upstream.MemoryFactor(x.req)) }

// IsLoopback is for requests that never wait, as the one whose turn it is may be waiting for them.
func IsLoopback(ctx context.Context) bool { return userOf(ctx) == user.APIServerUser }

func userOf(ctx context.Context) string {
	if u, ok := request.UserFrom(ctx); ok {
		return u.GetName()
	}
	return ""
}
