package encoded

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"

	"k8s.io/apimachinery/pkg/runtime"
)

var (
	// ErrMismatch means that shared bytes are not, or would not be, what the encoder gives.
	ErrMismatch = errors.New("shared bytes differ from the encoder's")
	// ErrNoEncoder is for an Encoder to return once it is out of reach. The bytes that it has made stay good.
	ErrNoEncoder = errors.New("the server does not serve the resource in this way any more")
)

// Meter follows the work of the senders of one resource. It is called concurrently.
type Meter interface {
	// Encoded counts objects that had no bytes.
	Encoded(objects int)
	// Sending counts objects that are about to be written, and says whether to check one of them.
	Sending(objects int) (check bool)
}

// Sender writes objects in one format.
type Sender struct {
	Format Format
	Meter  Meter
	// Sent, unless it is nil, learns the length of each object that has been written.
	Sent func(size int)
}

// Size returns the length of the stage's objects, with a separator for each. gzip says
// how they are likely to be sent.
func (s Sender) Size(ctx context.Context, stage Stage, gzip bool) (int64, error) {
	j := s.job(stage, true)
	if err := j.loadItems(ctx, gzip); err != nil {
		return 0, err
	}
	size := 0
	for _, p := range j.runs {
		if p.whole != nil {
			size += len(j.Separator) + p.whole.block.Size()
		}
		for _, it := range p.items {
			size += len(j.Separator) + it.size()
		}
	}
	return int64(size), nil
}

// Send writes prefix, and then the stage's objects with separators between them. It writes nothing unless it has them all.
func (s Sender) Send(ctx context.Context, prefix string, stage Stage, out *Output) error {
	j := s.job(stage, out.gzip)
	err := j.loadItems(ctx, out.gzip)
	if err == nil && out.gzip {
		err = j.makeBlocks(ctx)
	}
	if err == nil && s.Meter.Sending(stage.Len()) {
		err = j.check(j.runs[rand.IntN(len(j.runs))])
	}
	if err != nil {
		return err
	}
	r := getReader()
	defer putReader(r)
	separator, between := []byte(prefix), []byte(j.Separator)
	for _, p := range j.runs {
		if p.whole != nil {
			out.add(separator)
			out.addBlock(p.whole.block)
			separator = between
		}
		for _, it := range p.items {
			out.add(separator)
			out.addItem(r, it)
			separator = between
		}
		if out.err != nil {
			break
		}
		if s.Sent != nil {
			p.sizes(s.Sent)
		}
	}
	return out.err
}

func (r *encodedRun) sizes(each func(int)) {
	if r.whole != nil {
		for _, s := range r.whole.spans {
			each(int(s.size))
		}
	}
	for _, it := range r.items {
		each(it.size())
	}
}

// Read returns the bytes of each of a few objects, as parts of buf.
func (s Sender) Read(ctx context.Context, store *Store, objects []Object, buf *bytes.Buffer) ([][]byte, error) {
	j := s.job(Stage{store: store, runs: []run{{objects: objects}}}, false)
	if err := j.loadItems(ctx, false); err != nil {
		return nil, err
	}
	return readAll(j.runs[0].items, buf)
}

func (s Sender) job(stage Stage, useBlocks bool) *job {
	j := &job{Format: s.Format, store: stage.store, role: asItem, meter: s.Meter, runs: make([]encodedRun, len(stage.runs))}
	for i, r := range stage.runs {
		j.runs[i].run = r
	}
	if useBlocks {
		j.findBlocks()
	}
	return j
}

// check encodes one of the run's objects again, and looks for the result in what is about to be written.
func (j *job) check(p encodedRun) error {
	i := rand.IntN(len(p.objects))
	var scratch, kept bytes.Buffer
	fresh, err := j.encode([]runtime.Object{p.objects[i].Object()}, &scratch)
	if errors.Is(err, ErrNoEncoder) {
		return nil
	} else if err != nil {
		return err
	}
	var same bool
	if p.whole != nil {
		plain, err := p.whole.block.Inflate()
		same = err == nil && bytes.Contains(plain, fresh[0])
	} else {
		same = new(reader).read(p.items[i], &kept) == nil && bytes.Equal(kept.Bytes(), fresh[0])
	}
	if !same {
		return fmt.Errorf("%w for %s at revision %d", ErrMismatch, p.objects[i].Key(), p.objects[i].Revision())
	}
	return nil
}
