package share

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"iter"
	"math"
	"net/http"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/internal/apilist"
	"github.com/crowsnest/crowsnest/internal/encoded"
	"github.com/crowsnest/crowsnest/internal/envelope"
	"github.com/crowsnest/crowsnest/internal/memory"
	"github.com/crowsnest/crowsnest/internal/upstream"
)

// maxMeasured bounds the bytes that a list holds between measuring and sending them.
const maxMeasured = 2 << 20

// Selection is what storage has chosen for a list.
type Selection struct {
	// Objects yields at least one, in key order.
	Objects iter.Seq[encoded.Object]
	// Store keeps their bytes. It is nil if none of them is a cache's.
	Store *encoded.Store
	// Filtered says that the cache may have others between them.
	Filtered bool
	// Finish gives a list of any of the objects the metadata of the response.
	Finish func(apilist.Items) error
}

// TakeList reports whether the filter will write the objects. If so, storage must return its list
// finished but empty. It must be called on the goroutine that called storage.
func (r *Resource) TakeList(ctx context.Context, s Selection) bool {
	x := exchangeFrom(ctx)
	if x == nil || x.list == nil || x.info.Verb != "list" {
		return false
	}
	outcome := r.outcomeOf(ctx, x)
	if s.Store != nil {
		r.metrics.SharedRead(outcome.String())
		r.note(outcome)
	}
	if outcome != shared && outcome != otherFormat || (outcome != shared || s.Store == nil) && isOneBatch(s.Objects, x.batchWeight()) {
		return false
	}
	x.list.taken = &takenList{Selection: s, x: x, resource: r, acceptsGzip: upstream.TakeOverGzip(x.req, false)}
	return true
}

// batchWeight is as much as any request may have the server encode at once.
func (x *exchange) batchWeight() int { return int(memory.FreeLoan / x.memoryFactor()) }

func isOneBatch(objects iter.Seq[encoded.Object], weight int) bool {
	for o := range objects {
		if weight -= o.Weight(); weight < 0 {
			return false
		}
	}
	return true
}

// takenList writes one list.
type takenList struct {
	Selection
	x           *exchange
	resource    *Resource
	acceptsGzip bool
	// ignoreMismatch is set if a failure says nothing against the bytes that are kept: the list uses none, or a batch
	// has reached another store, after an edit of the resource's definition.
	ignoreMismatch atomic.Bool

	// These are set as the response takes shape.
	parts   []part // that are still to be sent
	gzip    bool
	items   int
	written int
}

// answer writes the response around the envelope of an empty list.
func (l *takenList) answer(empty []byte) error {
	ctx, mediaType := l.x.req.Context(), l.x.w.Header().Get("Content-Type")
	around, err := envelope.Read(mediaType, empty)
	if err != nil {
		return err
	}
	encoder := batchEncoder{list: l, around: around}
	format := upstream.Negotiate(l.x.req, l.resource.unstructured, mediaType)
	if choice, certain := format.Choice(l.x.req, l.resource.unstructured); certain && l.Store != nil {
		encoder.choice = choice
		l.parts = l.keptParts(l.sender(format.Accept, around.Traits().Separator, encoder.encodeToKeep))
	} else {
		l.ignoreMismatch.Store(true)
		encoder.choice = upstream.ChoiceOf(l.x.req)
		if l.parts, err = l.unkeptParts(ctx, encoder, mediaType); err != nil {
			return err
		}
	}
	l.Objects = nil // A slow client should not hold on to the entries that it has had.
	return l.send(ctx, encoder)
}

func (l *takenList) sender(accept, separator string, encode encoded.Encoder) encoded.Sender {
	// One store may serve several groups and versions.
	info := l.x.info
	id := fmt.Sprintf("list of %s/%s/%s in %s", info.APIGroup, info.APIVersion, info.Resource, accept)
	return encoded.Sender{Meter: (*meter)(l.resource), Format: encoded.Format{ID: id, Separator: separator, Encode: encode}}
}

func (l *takenList) send(ctx context.Context, encoder batchEncoder) error {
	around, count := encoder.around, 0
	size, err := l.measure(ctx, around.Traits())
	if err != nil {
		return err
	}
	for _, p := range l.parts {
		count += p.Len()
	}
	head, tail := around.Head(count, size), around.Tail()
	l.gzip = l.acceptsGzip && int64(len(head)+len(tail))+size > upstream.GzipThreshold

	out := encoded.NewOutput(l, l.gzip)
	if l.resource.unstructured && len(l.parts) > 1 {
		err = l.sendWithinBatch(ctx, encoder, head, out)
	} else {
		err = l.sendParts(ctx, around, head, out)
	}
	if err != nil {
		return err
	}
	if got := out.Size() - int64(len(head)); !bytes.Equal(around.Head(l.items, got), head) {
		return fmt.Errorf("%w: %d items of %d bytes have become %d of %d", encoded.ErrMismatch, count, size, l.items, got)
	}
	_, _ = out.Write(tail) // any error comes again
	return out.Close()
}

// measure returns the length of the items and their separators, or of as many as the response depends on.
func (l *takenList) measure(ctx context.Context, traits envelope.Traits) (int64, error) {
	size, enough := -int64(len(traits.Separator)), int64(math.MinInt64)
	switch {
	case traits.NeedsSize:
		enough = math.MaxInt64
	case l.acceptsGzip:
		enough = upstream.GzipThreshold + 1
	}
	for i := 0; i < len(l.parts) && size < enough; i++ {
		if err := context.Cause(ctx); err != nil {
			return 0, err
		}
		n, err := l.parts[i].size(ctx, size < maxMeasured)
		if err != nil {
			return 0, err
		}
		size += n
	}
	return size, nil
}

func (l *takenList) sendParts(ctx context.Context, around envelope.Envelope, head []byte, out *encoded.Output) error {
	_, _ = out.Write(head) // any error comes again
	for len(l.parts) > 0 {
		if err := context.Cause(ctx); err != nil {
			return err
		}
		n, err := l.parts[0].send(ctx, l.prefix(around), out)
		if err != nil {
			return err
		}
		l.parts[0] = nil
		l.items, l.parts = l.items+n, l.parts[1:]
	}
	return nil
}

// prefix is what precedes the next item.
func (l *takenList) prefix(around envelope.Envelope) string {
	if l.items == 0 {
		return ""
	}
	return around.Traits().Separator
}

// sendWithinBatch is for a custom resource, which may cease to be served while the list is under way. So
// the parts are sent from within one more batch, which has reached storage and waits there. If later ones
// cannot, it takes all the objects that are left.
func (l *takenList) sendWithinBatch(ctx context.Context, encoder batchEncoder, head []byte, out *encoded.Output) error {
	var failure error
	var body bytes.Buffer
	reached, needed := false, false
	items, err := encoder.encodeWith(&body, func(store *Resource) (rest []runtime.Object) {
		if store == l.resource {
			reached, failure = true, l.sendParts(ctx, encoder.around, head, out)
		}
		if errors.Is(failure, encoded.ErrNoEncoder) {
			rest, failure = l.decodeRest(ctx)
			needed = failure == nil
		}
		if !needed {
			upstream.ExitHandler()
		}
		return rest
	})
	switch {
	case !reached:
		return encoded.ErrNoEncoder
	case !needed:
		return failure
	case err != nil:
		return err
	}
	l.items += writeItems(out, l.prefix(encoder.around), encoder.around.Traits().Separator, items)
	return out.Err()
}

func (l *takenList) decodeRest(ctx context.Context) ([]runtime.Object, error) {
	var rest []encoded.Object
	var weight int64
	for _, p := range l.parts {
		for o := range p.Objects() {
			rest, weight = append(rest, o), weight+int64(o.Weight())
		}
	}
	if err := l.resource.HoldDecoded(ctx, weight); err != nil {
		return nil, err
	}
	return decode(rest), nil
}

// Write sends the headers with the first bytes. Until then, the ordinary path can still take over.
func (l *takenList) Write(p []byte) (int, error) {
	w := l.x.socket
	if !w.started.Load() {
		if l.gzip {
			upstream.AnnounceGzip(l.x.w.Header())
		}
		w.WriteHeader(http.StatusOK)
	}
	n, err := w.Write(p)
	l.written += n
	return n, err
}
