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

// lot is the wants that make one pack.
type lot struct {
	wants  []*want
	weight int
	// part is set if they are all of its objects, and their pack may be its block.
	part *part
}

// appendLots appends wants of any parts, a few to a lot.
func appendLots(lots []lot, wants []*want) []lot {
	for some, weight := range divide(wants, func(w *want) int { return weigh(w.object) }, packLen) {
		lots = append(lots, lot{wants: some, weight: weight})
	}
	return lots
}

// loadItems gives items to the parts that have no block, and encodes those that nobody else does.
// With gzip, a lasting part that has to be encoded whole gets its block at once.
func (s *Sender) loadItems(ctx context.Context, parts []part, gzip bool) error {
	var lots []lot
	var missing, loose []*want
	for i := range parts {
		p := &parts[i]
		if p.whole != nil {
			continue
		}
		p.items = make([]item, len(p.objects))
		before := len(missing)
		for j, o := range p.objects {
			if p.items[j] = o.Shelf().item(s.label); p.items[j].pack == nil {
				missing = append(missing, &want{object: o, item: &p.items[j]})
			}
		}
		if own := missing[before:]; gzip && !p.casual && len(own) == len(p.objects) {
			lots, loose = append(appendLots(lots, loose), lot{wants: own, weight: p.weight, part: p}), nil
		} else {
			loose = append(loose, own...)
		}
	}
	if err := inBatches(appendLots(lots, loose), s.encodeShared); err != nil {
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
	return inBatches(appendLots(nil, lost), func(batch []lot) error {
		_, err := s.makePacks(batch)
		return err
	})
}

func inBatches(lots []lot, do func(batch []lot) error) error {
	var batches [][]lot
	for batch := range groups(slices.Values(lots), func(l lot) int { return l.weight }, batchWeight, math.MaxInt) {
		batches = append(batches, batch)
	}
	return spread(len(batches), func(i int) error { return do(batches[i]) })
}

// encodeShared claims what it can of the batch, encodes that, and notes the rivals for the rest.
// Claiming a batch only when its turn has come lets concurrent senders divide a stage between them.
func (s *Sender) encodeShared(batch []lot) error {
	var cells []*cell
	var claimed []lot
	for _, l := range batch {
		c := newCell(s.label)
		defer c.settle()
		var mine lot
		for _, w := range l.wants {
			if w.rival = w.object.Shelf().items.hang(c, len(mine.wants), always); w.rival == nil {
				mine.wants = append(mine.wants, w)
			}
		}
		if len(mine.wants) == len(l.wants) {
			mine.part = l.part
		}
		if len(mine.wants) > 0 {
			cells, claimed = append(cells, c), append(claimed, mine)
		}
	}
	packs, err := s.makePacks(claimed)
	for i, p := range packs {
		c, first := cells[i], claimed[i].wants[0].object
		if c.fill(p, first); p.block != nil {
			c.digest = claimed[i].part.digest
			first.Shelf().blocks.hang(c, 0, never)
		}
	}
	return err
}

// makePacks makes a pack of each lot with one call of the encoder, and gives each want its item.
func (s *Sender) makePacks(lots []lot) ([]*pack, error) {
	var objects []runtime.Object
	for _, l := range lots {
		for _, w := range l.wants {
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
	packs := make([]*pack, len(lots))
	for i, l := range lots {
		items := encoded[:len(l.wants)]
		if encoded = encoded[len(items):]; l.part != nil && !slices.ContainsFunc(items, outreachesDeflate) {
			packs[i] = newBlock(items, s.form.Separator)
			l.part.whole, l.part.items = packs[i], nil
		} else {
			packs[i] = newPack(items)
		}
		for j, w := range l.wants {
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
