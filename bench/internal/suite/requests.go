package suite

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crowsnest/crowsnest/bench/internal/check"
	"github.com/crowsnest/crowsnest/bench/internal/dataset"
)

const (
	jsonFormat     = runtime.ContentTypeJSON
	protobufFormat = runtime.ContentTypeProtobuf

	// watchListQuery is what an informer sends when it starts.
	watchListQuery = "?watch=true&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true"
)

// nativeFormat is the format in which the shape is stored.
func (t *trial) nativeFormat() string {
	if t.Dataset.Shape == dataset.Unstructured {
		return jsonFormat
	}
	return protobufFormat
}

func (t *trial) collectionPath() string { return t.Dataset.Path(types.NamespacedName{}) }

// lonePath is that of the namespace that holds only object 0.
func (t *trial) lonePath() string {
	return t.Dataset.Path(types.NamespacedName{Namespace: dataset.LoneNamespace})
}

func (t *trial) objectPaths(indexes ...int) (paths []string, err error) {
	err = t.ask("Paths", Writes{Dataset: t.Dataset, Indexes: indexes}, &paths)
	return paths, err
}

func (t *trial) request(ctx context.Context, target, format string) *http.Request {
	path, query, _ := strings.Cut(target, "?")
	request := http.Request{Method: http.MethodGet, URL: &url.URL{Path: path, RawQuery: query}, Header: http.Header{"Accept": {format}}}
	return request.WithContext(ctx)
}

// A response is a sink for anything but a watch. It keeps the stamps, and the first bytes.
type response struct {
	check.Scanner
	header http.Header
	status int
	head   []byte
}

func (r *response) Header() http.Header    { return r.header }
func (r *response) WriteHeader(status int) { r.status = status }

func (r *response) Write(p []byte) (int, error) {
	r.head = append(r.head, p[:min(len(p), cap(r.head)-len(r.head))]...)
	return r.Scanner.Write(p)
}

func (t *trial) fetch(request *http.Request) (*response, error) {
	r := &response{header: http.Header{}, head: make([]byte, 0, 512)}
	t.server.ServeHTTP(r, request)
	if r.status != http.StatusOK {
		return nil, fmt.Errorf("%s %s: status %d: %q", request.Method, request.URL, r.status, r.head)
	}
	return r, nil
}

// read makes a get or list request, and fails unless the response holds what it should.
func (t *trial) read(target, format string, want check.Tally) error {
	r, err := t.fetch(t.request(context.Background(), target, format))
	if err != nil {
		return err
	}
	return r.Tally.SameVersions(want)
}

// watchList fails unless the initial events of the whole collection are what they should be.
func (t *trial) watchList(format string, want check.Tally) error {
	w := &watcher{initial: true}
	if err := w.run(context.Background(), t, watchListQuery, format); err != nil {
		return err
	}
	return w.tally.SameVersions(want)
}
