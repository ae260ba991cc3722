package stream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/apiserver/pkg/endpoints/filters"
	"k8s.io/apiserver/pkg/endpoints/handlers/responsewriters"
	"k8s.io/apiserver/pkg/endpoints/request"
)

// parseRequest returns what the client asks for. Any error is the client's.
func (h *Handler) parseRequest(req *http.Request) ([]*target, error) {
	query, err := parseQuery(req.URL.RawQuery, "resource", "lastEventId")
	if err != nil {
		return nil, err
	}
	named := query["resource"]
	switch {
	case len(named) == 0:
		return nil, errors.New(`name at least one collection in a "resource" parameter`)
	case len(named) > h.config.MaxResources:
		return nil, fmt.Errorf("too many resources: %d, of at most %d", len(named), h.config.MaxResources)
	}
	targets := make([]*target, len(named))
	for i, text := range named {
		if targets[i], err = h.catalog.parseTarget(text); err != nil {
			return nil, fmt.Errorf("resource %.200q: %w", text, err)
		}
	}
	// A browser reconnects to the URL that it began with, so the header is the more recent.
	if id := cmp.Or(req.Header.Get("Last-Event-ID"), query.Get("lastEventId")); id != "" {
		cursors, err := parseID(id, fingerprint(targets), len(targets))
		if err != nil {
			return nil, fmt.Errorf("last event id %.200q: %w", id, err)
		}
		for i, p := range cursors {
			if !p.known {
				p = cursor{}
			}
			targets[i].start, targets[i].stale = p, !p.known
		}
	}
	return targets, nil
}

// parseQuery is strict, because a selector that is misspelled or repeated would be dropped in silence.
func parseQuery(raw string, known ...string) (url.Values, error) {
	query, err := url.ParseQuery(raw)
	if err != nil {
		return nil, err
	}
	for name, values := range query {
		if !slices.Contains(known, name) {
			return nil, fmt.Errorf("unknown parameter %.200q: want %s", name, strings.Join(known, " or "))
		}
		if len(values) > 1 && name != "resource" {
			return nil, fmt.Errorf("parameter %q is repeated", name)
		}
	}
	return query, nil
}

// context returns ctx as the authorizer and the registry would get it for a watch of the target.
func (t *target) context(ctx context.Context) context.Context {
	return request.WithNamespace(request.WithRequestInfo(ctx, t.info), t.info.Namespace)
}

func (h *Handler) authorize(ctx context.Context, t *target) error {
	ctx = t.context(ctx)
	attributes, err := filters.GetAuthorizerAttributes(ctx)
	if err != nil {
		return apierrors.NewInternalError(err)
	}
	if attributes.GetUser() == nil {
		return apierrors.NewUnauthorized("the request has no user")
	}
	// As in the server's filter, one authorizer's error does not undo another's consent.
	switch decision, reason, err := h.authorizer.Authorize(ctx, attributes); {
	case decision == authorizer.DecisionAllow:
		return nil
	case err != nil:
		return apierrors.NewInternalError(err)
	default:
		return responsewriters.ForbiddenStatusError(attributes, reason)
	}
}
