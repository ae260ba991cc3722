package dropin

import (
	"bufio"
	"compress/gzip"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/cbor/direct"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

const (
	asTable       = "application/json;as=Table;g=meta.k8s.io;v=v1"
	watchListArgs = "sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true"
)

type request struct {
	method, path      string
	accept            string
	contentType, body string
	gzip, websocket   bool
}

func get(path string) request { return request{method: http.MethodGet, path: path} }

func mergePatch(path, patch string) request {
	return request{method: http.MethodPatch, path: path, contentType: "application/merge-patch+json", body: patch}
}

func (r request) String() string {
	return fmt.Sprintf("%s %s (accept %q, gzip %t, websocket %t) %.200s", r.method, r.path, r.accept, r.gzip, r.websocket, r.body)
}

// head is what a response says before its body, less what names the moment or the request.
type head struct {
	Code                                              int
	ContentType, ContentEncoding, RetryAfter, Warning string
}

type answer struct {
	Head head
	Body string
}

// String starts with the status code, and is what patterns are matched against.
func (a answer) String() string { return fmt.Sprintf("%d %s", a.Head.Code, a.Body) }

// send returns the body without its gzip encoding. It ends with ctx.
func (s *server) send(ctx context.Context, r request) (head, io.ReadCloser, error) {
	req, err := http.NewRequestWithContext(ctx, r.method, s.config.Host+r.path, strings.NewReader(r.body))
	if err != nil {
		return head{}, nil, err
	}
	req.Header.Set("User-Agent", "dropin")
	req.Header.Set("Accept", r.accept)
	req.Header.Set("Content-Type", r.contentType)
	// Without the header, Go's transport would ask for gzip and hide that it did.
	req.Header.Set("Accept-Encoding", "identity")
	if r.gzip {
		req.Header.Set("Accept-Encoding", "gzip")
	}
	response, err := s.client.Do(req)
	if err != nil {
		return head{}, nil, err
	}
	header := response.Header.Get
	h := head{response.StatusCode, header("Content-Type"), header("Content-Encoding"), header("Retry-After"), header("Warning")}
	if h.ContentEncoding == "gzip" {
		return h, &gunzip{ReadCloser: response.Body}, nil
	}
	return h, response.Body, nil
}

// gunzip takes one gzip member at a time. Left to itself, a gzip.Reader holds back the end of a
// member until the next one starts, which on a watch may be never.
type gunzip struct {
	io.ReadCloser
	source *bufio.Reader
	member *gzip.Reader
}

func (g *gunzip) Read(p []byte) (n int, err error) {
	if g.source == nil {
		g.source = bufio.NewReader(g.ReadCloser)
	}
	if g.member == nil {
		if g.member, err = gzip.NewReader(g.source); err != nil {
			return 0, err
		}
		g.member.Multistream(false)
	}
	if n, err = g.member.Read(p); err == io.EOF {
		g.member, err = nil, nil
	}
	return n, err
}

// do fails only if there is no complete response.
func (s *server) do(ctx context.Context, r request) (answer, error) {
	ctx, cancel := context.WithTimeout(ctx, testenv.Timeout)
	defer cancel()
	h, body, err := s.send(ctx, r)
	if err != nil {
		return answer{}, err
	}
	defer func() { _ = body.Close() }()
	raw, err := io.ReadAll(body)
	if err != nil {
		return answer{}, fmt.Errorf("%v: %w", r, err)
	}
	text, err := comparableText(h.ContentType, raw)
	return answer{h, text}, err
}

// succeed is do for a request that must not be refused.
func (s *server) succeed(ctx context.Context, r request) (answer, error) {
	a, err := s.do(ctx, r)
	if err == nil && a.Head.Code >= http.StatusMultipleChoices {
		err = fmt.Errorf("%v: %v", r, a)
	}
	return a, err
}

func (s *server) must(t *testing.T, r request) answer {
	t.Helper()
	a, err := s.succeed(t.Context(), r)
	expect.NoError(t, err)
	return a
}

// comparableText keeps every byte, except that CBOR becomes JSON: servers shuffle its map keys.
func comparableText(contentType string, raw []byte) (string, error) {
	if !strings.HasPrefix(contentType, runtime.ContentTypeCBOR) {
		return string(raw), nil
	}
	var value map[string]any
	if err := direct.Unmarshal(raw, &value); err != nil {
		return "", err
	}
	text, err := json.Marshal(value)
	return string(text), err
}

func decode[T any](t *testing.T, text string) (value T) {
	t.Helper()
	expect.NoError(t, json.Unmarshal([]byte(text), &value))
	return value
}

// listMeta returns the metadata of a JSON list, or the resource version of a JSON object.
func (a answer) listMeta(t *testing.T) metav1.ListMeta {
	t.Helper()
	return decode[metav1.PartialObjectMetadataList](t, a.Body).ListMeta
}

func (a answer) revision(t *testing.T) int64 {
	t.Helper()
	revision, err := strconv.ParseInt(a.listMeta(t).ResourceVersion, 10, 64)
	expect.NoError(t, err)
	return revision
}
