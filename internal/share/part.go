package share

import (
	"bytes"
	"context"
	"iter"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/internal/encoded"
	"github.com/crowsnest/crowsnest/internal/worker"
)

const (
	// sampleLen is how many objects show whether a list can be cut.
	sampleLen = 8
	// batchTurn is many times what a batch takes.
	batchTurn = 200 * time.Millisecond
)

// batchTurns is for the batches of all unkept parts, as the cores are the process's.
var batchTurns = worker.NewTurns()

// part is some consecutive objects of a list.
type part interface {
	Len() int
	Objects() iter.Seq[encoded.Object]
	// size returns the length of their items, with a separator for each. hold says that there is room
	// to hold on to those.
	size(ctx context.Context, hold bool) (int64, error)
	// send writes prefix and the items, and returns their number. If it cannot get them all, it writes nothing.
	send(ctx context.Context, prefix string, out *encoded.Output) (int, error)
}

// keptPart is in a format whose bytes all clients share.
type keptPart struct {
	encoded.Stage
	list   *takenList
	sender encoded.Sender
}

func (l *takenList) keptParts(sender encoded.Sender) (parts []part) {
	for stage := range l.Store.Stages(l.Objects, l.Filtered) {
		parts = append(parts, keptPart{Stage: stage, list: l, sender: sender})
	}
	return parts
}

func (p keptPart) size(ctx context.Context, _ bool) (int64, error) {
	return p.sender.Size(ctx, p.Stage, p.list.acceptsGzip)
}

func (p keptPart) send(ctx context.Context, prefix string, out *encoded.Output) (int, error) {
	return p.Len(), p.list.resource.send(ctx, p.sender, prefix, p.Stage, out)
}

// unkeptPart is one batch, which is encoded for this client alone.
type unkeptPart struct {
	objects   []encoded.Object
	encode    itemEncoder
	separator string
	// items are parts of body, which is nil unless they are at hand.
	items [][]byte
	body  *bytes.Buffer
}

// itemEncoder returns parts of body.
type itemEncoder func(ctx context.Context, objects []encoded.Object, body *bytes.Buffer) ([][]byte, error)

func (l *takenList) unkeptParts(ctx context.Context, encoder batchEncoder, mediaType string) (parts []part, err error) {
	objects, weight, traits := slices.Collect(l.Objects), l.x.batchWeight(), encoder.around.Traits()
	sample := sampleOf(objects, weight)
	scratch := encoded.GetBuffer()
	defer encoded.PutBuffer(scratch)
	items, err := encoder.encodeSample(sample, scratch)
	if err != nil {
		return nil, err
	}
	encode := encoder.encodeAnew
	if traits.Table && !traits.Indented && mediaType == runtime.ContentTypeJSON {
		encode = l.rowEncoder(ctx, encoder, sample, items)
	}
	for batch := range encoded.Batches(slices.Values(objects), weight) {
		parts = append(parts, &unkeptPart{objects: batch, encode: encode, separator: traits.Separator})
	}
	return parts, nil
}

// sampleOf returns a few objects from all over the list.
func sampleOf(objects []encoded.Object, weight int) (sample []encoded.Object) {
	n := min(sampleLen, len(objects))
	for i := 0; i < n && (i < 2 || weight > 0); i++ {
		sample = append(sample, objects[i*(len(objects)-1)/max(n-1, 1)])
		weight -= sample[i].Weight()
	}
	return sample
}

// encodeSample returns the items of a sample, and fails unless each object has one, in its place. A
// conversion is free to sort a list, as the Table of flow schemas does, and then it cannot be cut.
// The first object comes again at the end, where a sort would not leave it unless all of these rank alike.
func (e batchEncoder) encodeSample(sample []encoded.Object, body *bytes.Buffer) ([][]byte, error) {
	e.choice = e.choice.WithRows(metav1.IncludeMetadata)
	items, err := e.encodeInOrder(decode(slices.Concat(sample, sample[:1])), body, func(item []byte, m objectID) bool {
		return bytes.Contains(item, []byte(m.name)) && bytes.Contains(item, []byte(m.version))
	})
	if err != nil {
		return nil, err
	}
	return items[:len(sample)], nil
}

func (e batchEncoder) encodeAnew(_ context.Context, objects []encoded.Object, body *bytes.Buffer) ([][]byte, error) {
	return e.encode(decode(objects), body)
}

func decode(objects []encoded.Object) []runtime.Object {
	decoded := make([]runtime.Object, len(objects))
	for i, o := range objects {
		decoded[i] = o.Object()
	}
	return decoded
}

func (p *unkeptPart) Len() int                          { return len(p.objects) }
func (p *unkeptPart) Objects() iter.Seq[encoded.Object] { return slices.Values(p.objects) }

func (p *unkeptPart) load(ctx context.Context) error {
	if p.body != nil {
		return nil
	}
	end, err := batchTurns.Take(ctx, batchTurn)
	if err != nil {
		return err
	}
	defer end()
	p.body = encoded.GetBuffer()
	p.items, err = p.encode(ctx, p.objects, p.body)
	return err
}

func (p *unkeptPart) drop() {
	encoded.PutBuffer(p.body)
	p.body, p.items = nil, nil
}

func (p *unkeptPart) size(ctx context.Context, hold bool) (size int64, err error) {
	if err := p.load(ctx); err != nil {
		return 0, err
	}
	for _, item := range p.items {
		size += int64(len(p.separator) + len(item))
	}
	if !hold {
		p.drop()
	}
	return size, nil
}

func (p *unkeptPart) send(ctx context.Context, prefix string, out *encoded.Output) (int, error) {
	if err := p.load(ctx); err != nil {
		return 0, err
	}
	defer p.drop()
	return writeItems(out, prefix, p.separator, p.items), out.Err()
}

// writeItems returns their number, and leaves any error in out.
func writeItems(out *encoded.Output, prefix, separator string, items [][]byte) int {
	before, between := []byte(prefix), []byte(separator)
	for _, item := range items {
		_, _ = out.Write(before)
		_, _ = out.Write(item)
		before = between
	}
	return len(items)
}
