package ready

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"unique"

	"k8s.io/apimachinery/pkg/runtime"
)

// ErrMismatch means that ready-made bytes are not, or would not be, what the encoder gives.
var ErrMismatch = errors.New("shared bytes differ from the encoder's")

// Meter follows the work of the senders of one resource. It is called concurrently.
type Meter interface {
	// Encoded counts objects that had no bytes.
	Encoded(objects int)
	// Sending counts objects that are about to be written, and says whether to check one of them.
	Sending(objects int) (check bool)
}

// Sender writes objects in one form.
type Sender struct {
	form  Form
	label label
	meter Meter
}

// NewSender returns a sender, which needs no closing.
func NewSender(form Form, meter Meter) *Sender {
	return &Sender{form: form, label: label{form: unique.Make(form.ID)}, meter: meter}
}

// Size returns the length of the stage's objects, with the separators between them. gzip says
// how they are likely to be sent.
func (s *Sender) Size(ctx context.Context, stage Stage, gzip bool) (int64, error) {
	parts := s.parts(stage, true)
	if err := s.loadItems(ctx, parts, gzip); err != nil {
		return 0, err
	}
	size := -len(s.form.Separator)
	for _, p := range parts {
		if p.whole != nil {
			size += len(s.form.Separator) + p.whole.block.Size()
		}
		for _, it := range p.items {
			size += len(s.form.Separator) + it.size()
		}
	}
	return int64(size), nil
}

// Send writes the stage's objects, with separators between them. It writes none unless it has them all.
func (s *Sender) Send(ctx context.Context, stage Stage, out *Output) error {
	parts := s.parts(stage, out.gzip)
	err := s.loadItems(ctx, parts, out.gzip)
	if err == nil && out.gzip {
		err = s.makeBlocks(ctx, parts)
	}
	if err == nil && s.meter.Sending(stage.Len()) {
		err = s.check(parts[rand.IntN(len(parts))])
	}
	if err != nil {
		return err
	}
	r := getReader()
	defer putReader(r)
	var separator []byte
	between := []byte(s.form.Separator)
	for _, p := range parts {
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
	}
	return out.err
}

func (s *Sender) parts(stage Stage, useBlocks bool) []part {
	parts := make([]part, len(stage.runs))
	for i, r := range stage.runs {
		parts[i].run = r
	}
	if useBlocks {
		s.findBlocks(parts)
	}
	return parts
}

// check encodes one of the part's objects again, and looks for the result in what is about to be written.
func (s *Sender) check(p part) error {
	i := rand.IntN(len(p.objects))
	var scratch, kept bytes.Buffer
	fresh, err := s.encode([]runtime.Object{p.objects[i].Decode()}, &scratch)
	if err != nil {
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
