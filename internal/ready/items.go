package ready

import (
	"bytes"
	"context"
	"fmt"
	"math"
	"slices"

	"k8s.io/apimachinery/pkg/runtime"
)

// want is an object whose item is being looked for.
type want struct {
	object Object
	item   *item
	// rival is set if another sender is encoding the object.
	rival *ref
}

func weighWant(w *want) int { return weigh(w.object) }

// loadItems gives items to the parts that have no block, and encodes those that nobody else does.
func (s *Sender) loadItems(ctx context.Context, parts []part) error {
	var missing []*want
	for i := range parts {
		p := &parts[i]
		if p.whole != nil {
			continue
		}
		p.items = make([]item, len(p.objects))
		for j, o := range p.objects {
			if p.items[j] = o.Shelf().item(s.label); p.items[j].pack == nil {
				missing = append(missing, &want{object: o, item: &p.items[j]})
			}
		}
	}
	if err := inBatches(missing, s.encodeShared); err != nil {
		return err
	}
	// A rival may fail, or the budget may have no room for what it made.
	var lost []*want
	for _, w := range missing {
		// What it made may have moved into a block by now.
		for r := w.rival; r != nil && w.item.pack == nil; r = w.object.Shelf().items.successor(r) {
			p, err := r.cell.await(ctx)
			if err != nil {
				return err
			}
			*w.item = item{pack: p, index: r.index}
		}
		if w.item.pack == nil {
			lost = append(lost, w)
		}
	}
	return inBatches(lost, s.encodePrivate)
}

func inBatches(wants []*want, do func(batch []*want) error) error {
	var batches [][]*want
	for batch := range groups(slices.Values(wants), weighWant, batchWeight, math.MaxInt) {
		batches = append(batches, batch)
	}
	return spread(len(batches), func(i int) error { return do(batches[i]) })
}

// encodeShared claims what it can of the batch, encodes that, and notes the rivals for the rest.
// Claiming a batch only when its turn has come lets concurrent senders divide a stage between them.
func (s *Sender) encodeShared(batch []*want) error {
	var cells []*cell
	var claimed [][]*want
	for group := range groups(slices.Values(batch), weighWant, runWeight, packLen) {
		c := newCell(s.label)
		defer c.settle()
		var mine []*want
		for _, w := range group {
			if w.rival = w.object.Shelf().items.hang(c, len(mine), always); w.rival == nil {
				mine = append(mine, w)
			}
		}
		if len(mine) > 0 {
			cells, claimed = append(cells, c), append(claimed, mine)
		}
	}
	packs, err := s.makePacks(claimed)
	for i, p := range packs {
		cells[i].fill(p, claimed[i][0].object)
	}
	return err
}

func (s *Sender) encodePrivate(batch []*want) error {
	var all [][]*want
	for group := range groups(slices.Values(batch), weighWant, runWeight, packLen) {
		all = append(all, group)
	}
	_, err := s.makePacks(all)
	return err
}

// makePacks makes a pack of each group with one call of the encoder, and gives each want its item.
func (s *Sender) makePacks(all [][]*want) ([]*pack, error) {
	var objects []runtime.Object
	for _, group := range all {
		for _, w := range group {
			objects = append(objects, w.object.Decode())
		}
	}
	if len(objects) == 0 {
		return nil, nil
	}
	scratch := getBuffer()
	defer putBuffer(scratch)
	encoded, err := s.encode(objects, scratch)
	if err != nil {
		return nil, err
	}
	s.meter.Encoded(len(encoded))
	packs := make([]*pack, len(all))
	for i, group := range all {
		packs[i], encoded = newPack(encoded[:len(group)]), encoded[len(group):]
		for j, w := range group {
			*w.item = item{pack: packs[i], index: j}
		}
	}
	return packs, nil
}

func (s *Sender) encode(objects []runtime.Object, scratch *bytes.Buffer) ([][]byte, error) {
	encoded, err := s.form.Encode(objects, scratch)
	if err == nil && len(encoded) != len(objects) {
		return nil, fmt.Errorf("%w: %d objects were encoded as %d", ErrMismatch, len(objects), len(encoded))
	}
	return encoded, err
}
