package ready

import (
	"context"
	"crypto/sha256"
)

// part is a run with its bytes: a block, or else the items.
type part struct {
	run
	digest [sha256.Size]byte
	whole  *pack // has the block
	items  []item
}

func (s *Sender) blockLabel(p *part) label { return label{form: s.label.form, casual: p.casual} }

// findBlocks gives the parts the blocks that are ready.
func (s *Sender) findBlocks(parts []part) {
	for i := range parts {
		p := &parts[i]
		p.digest = p.run.digest()
		if r := p.objects[0].Shelf().blocks.find(s.blockLabel(p)); r != nil && p.fits(r.cell) {
			p.whole = r.cell.load()
		}
	}
}

func (p *part) fits(c *cell) bool { return c.digest == p.digest }

// makeBlocks turns the parts' items into blocks, unless another sender does.
func (s *Sender) makeBlocks(ctx context.Context, parts []part) error {
	var missing []*part
	for i := range parts {
		if parts[i].whole == nil {
			missing = append(missing, &parts[i])
		}
	}
	rivals := make([]*ref, len(missing))
	err := spread(len(missing), func(i int) (err error) {
		rivals[i], err = s.makeBlock(missing[i])
		return err
	})
	if err != nil {
		return err
	}
	for i, p := range missing {
		if rivals[i] == nil {
			continue
		}
		made, err := rivals[i].cell.await(ctx)
		if err == nil && made == nil {
			made, err = s.deflate(p.items)
		}
		if err != nil {
			return err
		}
		p.whole, p.items = made, nil
	}
	return nil
}

// makeBlock gives the part a new block, or returns the rival that is making it. A block that is to
// last takes the place of its objects' packs, so that a form is held once.
func (s *Sender) makeBlock(p *part) (*ref, error) {
	c := newCell(s.blockLabel(p))
	c.digest = p.digest
	defer c.settle()
	if rival := p.objects[0].Shelf().blocks.hang(c, 0, p.fits); rival != nil {
		return rival, nil
	}
	made, err := s.deflate(p.items)
	if err != nil {
		return nil, err
	}
	p.whole, p.items = made, nil
	if c.fill(made, p.objects[0]); !p.casual && c.kept.Load() != nil {
		for i, o := range p.objects {
			o.Shelf().items.hang(c, i, never)
		}
	}
	return nil, nil
}

func (s *Sender) deflate(items []item) (*pack, error) {
	plain, r := getBuffer(), getReader()
	defer putBuffer(plain)
	defer putReader(r)
	for _, it := range items {
		if err := r.read(it, plain); err != nil {
			return nil, err
		}
	}
	texts := make([][]byte, len(items))
	for i, it := range items {
		texts[i] = plain.Next(it.size())
	}
	return newBlock(texts, s.form.Separator), nil
}
