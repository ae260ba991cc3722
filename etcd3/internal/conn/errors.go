package conn

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// No wait for etcd outlasts the pool's timeout. A call with one answer gets that as its deadline;
// a stream, which may rightly go on for longer, gets it for each answer that it is owed.

// timeoutError reaches a client as 504. It must not be a context's error or carry a gRPC status,
// as etcd's client would take either for leave to repeat a write.
func timeoutError(timeout time.Duration) error {
	return apierrors.NewTimeoutError(fmt.Sprintf("etcd did not answer within %v", timeout), 1)
}

func limitCalls(timeout time.Duration) grpc.UnaryClientInterceptor {
	return func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, call grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		limit := time.Now().Add(timeout)
		if deadline, ok := ctx.Deadline(); ok && !deadline.After(limit) {
			return call(ctx, method, request, reply, conn, opts...)
		}
		limited, cancel := context.WithDeadline(ctx, limit)
		defer cancel()
		err := call(limited, method, request, reply, conn, opts...)
		if err != nil && ctx.Err() == nil && !time.Now().Before(limit) {
			return timeoutError(timeout)
		}
		return err
	}
}

// watchdog ends a stream's context when etcd owes an answer for too long. It starts out waiting.
type watchdog struct {
	ctx     context.Context
	cancel  context.CancelCauseFunc
	timeout time.Duration
	timer   *time.Timer
}

func newWatchdog(ctx context.Context, timeout time.Duration) *watchdog {
	w := &watchdog{timeout: timeout}
	w.ctx, w.cancel = context.WithCancelCause(ctx)
	w.timer = time.AfterFunc(timeout, func() { w.cancel(timeoutError(timeout)) })
	return w
}

func (w *watchdog) waiting()  { w.timer.Reset(w.timeout) }
func (w *watchdog) answered() { w.timer.Stop() }

// stop ends the context.
func (w *watchdog) stop() {
	w.timer.Stop()
	w.cancel(nil)
}

// explain replaces the error of a stream that the watchdog has ended.
func (w *watchdog) explain(err error) error {
	if cause := context.Cause(w.ctx); apierrors.IsTimeout(cause) {
		return cause
	}
	return err
}

// codeOf is status.Code for errors of etcd's client, which strips the gRPC status from those that it knows.
func codeOf(err error) codes.Code {
	if known, ok := errors.AsType[rpctypes.EtcdError](err); ok {
		return known.Code()
	}
	return status.Code(err)
}

// denied reports whether etcd's user lacks the right to make a call.
func denied(err error) bool {
	code := codeOf(err)
	return code == codes.PermissionDenied || code == codes.Unauthenticated || errors.Is(err, rpctypes.ErrUserEmpty)
}
