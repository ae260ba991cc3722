package stream

import (
	"context"
	"errors"
	"net/http"
	"runtime/debug"
	"strconv"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/apiserver/pkg/endpoints/handlers/responsewriters"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/internal/clients"
	"github.com/crowsnest/crowsnest/internal/quota"
)

// eventBuffer is how many events may wait between a stream's forwarders and its writer.
const eventBuffer = 64

// Handler serves streams. It expects the user in the request's context, where the server's
// authentication filter puts it.
type Handler struct {
	authorizer authorizer.UnconditionalAuthorizer
	config     Config
	catalog    catalog
	refusals   *clients.RefusalLog

	// open ends with Close.
	open    context.Context
	close   context.CancelFunc
	streams *quota.Quota
}

// New returns a handler for every resource of the groups that can be listed and watched. Most
// servers call Install instead. Others must treat its requests as long-running, and Close it.
func New(authz authorizer.UnconditionalAuthorizer, config Config, groups ...*genericapiserver.APIGroupInfo) (*Handler, error) {
	if authz == nil {
		return nil, errors.New("a stream needs an authorizer, even if that is one that allows everything")
	}
	h := &Handler{authorizer: authz, refusals: clients.NewRefusalLog()}
	var err error
	if h.config, err = config.complete(); err != nil {
		return nil, err
	}
	if h.catalog, err = newCatalog(groups); err != nil {
		return nil, err
	}
	h.streams = quota.New(h.config.MaxStreams, "the server", "streams")
	h.open, h.close = context.WithCancel(context.Background())
	return h, nil
}

// Close ends the open streams, without waiting for them. Later ones end as soon as they have
// begun: unlike an error, that makes a browser try again.
func (h *Handler) Close() { h.close() }

// ServeHTTP implements http.Handler. A refusal is a Status in JSON.
func (h *Handler) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	if err := h.serve(w, req); err != nil {
		status := responsewriters.ErrorToAPIStatus(err)
		if status.Details != nil && status.Details.RetryAfterSeconds > 0 {
			w.Header().Set("Retry-After", strconv.Itoa(int(status.Details.RetryAfterSeconds)))
		}
		w.Header().Set("X-Content-Type-Options", "nosniff")
		responsewriters.WriteRawJSON(int(status.Code), status, w)
	}
}

// serve returns an error only if it has written nothing.
func (h *Handler) serve(w http.ResponseWriter, req *http.Request) error {
	if req.Method != http.MethodGet {
		w.Header().Set("Allow", http.MethodGet)
		return &apierrors.StatusError{ErrStatus: metav1.Status{
			Code: http.StatusMethodNotAllowed, Reason: metav1.StatusReasonMethodNotAllowed, Message: "a stream is opened with GET",
		}}
	}
	targets, err := h.parseRequest(req)
	if err != nil {
		return apierrors.NewBadRequest(err.Error())
	}
	client := quota.ClientOf(req.Context())
	if err := h.streams.Take(client); err != nil {
		h.refusals.Note(req.Context(), "streams", err)
		return err
	}
	defer h.streams.Return(client)
	for _, t := range targets {
		if err := h.authorize(req.Context(), t); err != nil {
			return err
		}
	}
	return h.stream(req.Context(), w, targets)
}

func (h *Handler) stream(ctx context.Context, w http.ResponseWriter, targets []*target) error {
	var forwarders sync.WaitGroup
	defer forwarders.Wait()
	ctx, cancel := context.WithTimeout(ctx, wait.Jitter(h.config.MaxDuration/2, 1))
	defer cancel()
	defer context.AfterFunc(h.open, cancel)()

	events, opened := make(chan event, eventBuffer), make(chan error, len(targets))
	for i, t := range targets {
		f := &forwarder{target: t, index: i, cursor: t.start, stale: t.stale, events: events, opened: opened}
		forwarders.Go(func() {
			// The server's own recovery covers only the request's goroutine.
			defer func() {
				if p := recover(); p != nil {
					klog.FromContext(ctx).Error(nil, "A registry panicked; ending the stream", "resource", t.info.Path, "panic", p, "stack", string(debug.Stack()))
					cancel()
				}
			}()
			f.run(t.context(ctx))
		})
	}
	if err := h.awaitWatches(ctx, opened, len(targets)); err != nil {
		return err
	}
	c := newConnection(ctx, w, h.config.WriteTimeout)
	defer c.close()
	if err := newWriter(c, targets).run(ctx, events, h.config.Heartbeat); err != nil {
		klog.FromContext(ctx).V(2).Info("A stream has ended early", "cause", err)
	}
	return nil
}

// awaitWatches returns a registry's refusal of the request, while that can still be the HTTP
// status. Other failures become events, because a browser would not retry after a status.
func (h *Handler) awaitWatches(ctx context.Context, opened <-chan error, watches int) error {
	timeout := time.After(h.config.Heartbeat)
	for range watches {
		select {
		case err := <-opened:
			if apierrors.IsBadRequest(err) || apierrors.IsInvalid(err) || apierrors.IsForbidden(err) {
				return err
			}
		case <-timeout:
			return nil
		case <-ctx.Done():
			return nil
		}
	}
	return nil
}
