package share

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/http"
	"slices"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/features"

	"github.com/crowsnest/crowsnest/internal/apilist"
	"github.com/crowsnest/crowsnest/internal/envelope"
	"github.com/crowsnest/crowsnest/internal/ready"
	"github.com/crowsnest/crowsnest/watchcache"
)

// gzipThreshold is the length up to which the API server does not compress a response.
const gzipThreshold = 128 << 10

var errOtherFormat = errors.New("the server chose a format that is not shared")

// List is what storage has selected for one response.
type List struct {
	// Entries are readable, and in key order. Filtered says that a selector chose among their neighbours.
	Entries  []*watchcache.Entry
	Filtered bool
	// Finish sets the metadata of a list of any of the entries to that of the response.
	Finish func(apilist.Items) error
}

// TakeList reports whether the entries will be written from shared bytes. If so, storage must
// return its list finished but empty. It must be called on the goroutine that called storage.
func (r *Resource) TakeList(ctx context.Context, list List) bool {
	if len(list.Entries) == 0 {
		return false
	}
	x := r.take(ctx, false)
	if x == nil {
		return false
	}
	x.list.taken = &takenList{
		x:           x,
		resource:    r,
		stages:      slices.Collect(ready.Stages(watchcache.Shareables(slices.Values(list.Entries)), list.Filtered)),
		finish:      list.Finish,
		acceptsGzip: x.takeOverGzip(features.APIResponseCompression),
	}
	return true
}

// takenList writes one list.
type takenList struct {
	x           *exchange
	resource    *Resource
	stages      []ready.Stage
	finish      func(apilist.Items) error
	acceptsGzip bool
	// redefined is set once a batch has reached another store, after an edit of the resource's definition.
	redefined atomic.Bool

	// These are set as the response takes shape.
	gzip    bool
	started bool // the client has been sent something
}

// answer writes the response around the envelope of an empty list, or returns envelope.ErrIncomplete.
func (l *takenList) answer(empty []byte) error {
	ctx, info, mediaType := l.x.req.Context(), l.x.info, l.x.w.Header().Get("Content-Type")
	format := negotiate(l.x.req, l.resource.unstructured, mediaType)
	if format.accept == "" || format.pretty {
		return errOtherFormat
	}
	read := envelope.JSON
	if mediaType == runtime.ContentTypeProtobuf {
		read = envelope.Protobuf
	}
	around, err := read(empty)
	if err != nil {
		return err
	}
	sender := ready.NewSender(ready.Form{
		// One store may serve several groups and versions.
		ID:        fmt.Sprintf("list of %s/%s/%s in %s", info.APIGroup, info.APIVersion, info.Resource, format.accept),
		Separator: around.Separator(),
		Encode:    batchEncoder{list: l, accept: format.accept, read: read, around: around}.encode,
	}, (*meter)(l.resource))
	return l.send(ctx, sender, around)
}

func (l *takenList) send(ctx context.Context, sender *ready.Sender, around envelope.Envelope) error {
	var enough int64
	switch {
	case around.NeedsSize():
		enough = math.MaxInt64
	case l.acceptsGzip:
		enough = gzipThreshold + 1
	}
	size, err := l.measure(ctx, sender, len(around.Separator()), enough)
	if err != nil {
		return err
	}
	head := around.Head(size)
	l.gzip = l.acceptsGzip && int64(len(head)+len(around.Tail()))+size > gzipThreshold

	out := ready.NewOutput(l, l.gzip)
	_, _ = out.Write(head) // any error comes again
	for i := range l.stages {
		if i > 0 {
			_, _ = out.Write([]byte(around.Separator()))
		}
		if err := context.Cause(ctx); err != nil {
			return err
		}
		if err := l.resource.send(ctx, sender, l.stages[i], out); err != nil {
			return err
		}
		// A slow client should not hold on to the entries that it has had.
		l.stages[i] = ready.Stage{}
	}
	if got := out.Size() - int64(len(head)); around.NeedsSize() && got != size {
		return fmt.Errorf("%w: items that took %d bytes now take %d", ready.ErrMismatch, size, got)
	}
	_, _ = out.Write(around.Tail())
	return out.Close()
}

// measure returns the length of the items and their separators, or of enough of them.
func (l *takenList) measure(ctx context.Context, sender *ready.Sender, separator int, enough int64) (size int64, err error) {
	for i := 0; i < len(l.stages) && size < enough; i++ {
		if err := context.Cause(ctx); err != nil {
			return 0, err
		}
		n, err := sender.Size(ctx, l.stages[i], l.acceptsGzip)
		if err != nil {
			return 0, err
		}
		if size += n; i > 0 {
			size += int64(separator)
		}
	}
	return size, nil
}

// Write sends the headers with the first bytes. Until then, the ordinary path can still take over.
func (l *takenList) Write(p []byte) (int, error) {
	w := l.x.w
	if !l.started {
		l.started = true
		if l.gzip {
			announceGzip(w.Header())
		}
		w.WriteHeader(http.StatusOK)
	}
	return w.Write(p)
}
