package upstream

import (
	"context"
	"maps"
	"net/http"
	"net/url"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/audit"
	"k8s.io/apiserver/pkg/warning"
)

const includeObject = "includeObject"

// Choice is all in a request that chooses the format of a list.
type Choice struct {
	accept, agent string
	query         url.Values
}

// ChoiceOf returns a client's.
func ChoiceOf(req *http.Request) Choice {
	query := req.URL.Query()
	maps.DeleteFunc(query, func(name string, _ []string) bool { return name != "pretty" && name != includeObject })
	return Choice{accept: req.Header.Get("Accept"), agent: req.UserAgent(), query: query}
}

// Accepting returns the choice of a client that sends nothing but this Accept header.
func Accepting(accept string) Choice { return Choice{accept: accept, query: url.Values{}} }

// RowsHaveMetadata reports whether the rows of a Table would hold their objects' metadata, all of it.
func (c Choice) RowsHaveMetadata() bool {
	policy := metav1.IncludeObjectPolicy(c.query.Get(includeObject))
	return (policy == "" || policy == metav1.IncludeMetadata) && !strings.Contains(c.accept, "drop")
}

// WithRows says what the rows of a Table are to hold of their objects. No other list heeds it.
func (c Choice) WithRows(policy metav1.IncludeObjectPolicy) Choice {
	c.query = maps.Clone(c.query)
	c.query.Set(includeObject, string(policy))
	return c
}

// BatchRequest returns a request that has a list's handler encode whatever storage gives it. It keeps
// the values of the client's context, which a registry's key function or its table may need. It does not
// end with the client, as others may be waiting for the same bytes.
func BatchRequest(ctx context.Context, list *http.Request, choice Choice) *http.Request {
	req := list.WithContext(unaudited{warning.WithWarningRecorder(context.WithoutCancel(ctx), noWarnings{})})
	req.Header, req.Body = http.Header{"Accept": {choice.accept}, "User-Agent": {choice.agent}}, http.NoBody
	// The limit is for a batch that goes astray.
	req.URL = new(*list.URL)
	req.URL.RawQuery = "limit=1&" + choice.query.Encode()
	return req
}

// noWarnings drops what the client has been told already.
type noWarnings struct{}

func (noWarnings) AddWarning(_, _ string) {}

// unaudited hides the client's audit event, whose key is not exported.
type unaudited struct{ context.Context }

func (c unaudited) Value(key any) any {
	value := c.Context.Value(key)
	if _, isAudit := value.(*audit.AuditContext); isAudit {
		return nil
	}
	return value
}
