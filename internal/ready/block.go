package ready

import (
	"context"
	"crypto/sha256"

	"github.com/crowsnest/crowsnest/internal/gzipjoin"
)

// blockRatio is the least by which a block must shrink to be kept. It is more than a pack's, as it costs less to make again.
const blockRatio = 3

// part is a run with its bytes: a block, or else the items.
type part struct {
	run
	digest [sha256.Size]byte
	block  *gzipjoin.Piece
	items  []item
}

func (s *Sender) blockLabel(p *part) label { return label{form: s.label.form, casual: p.casual} }

// findBlocks gives the parts the blocks that are ready.
func (s *Sender) findBlocks(parts []part) {
	for i := range parts {
		p := &parts[i]
		p.digest = p.run.digest()
		if r := p.objects[0].Shelf().blocks.find(s.blockLabel(p)); r != nil && r.cell.digest == p.digest {
			p.block = r.cell.load()
		}
	}
}

// makeBlocks turns the parts' items into blocks, unless another sender does.
func (s *Sender) makeBlocks(ctx context.Context, parts []part) error {
	var missing []*part
	for i := range parts {
		if parts[i].block == nil {
			missing = append(missing, &parts[i])
		}
	}
	rivals := make([]*ref[gzipjoin.Piece], len(missing))
	err := spread(len(missing), func(i int) error {
		p := missing[i]
		c := newCell[gzipjoin.Piece](s.blockLabel(p))
		c.digest = p.digest
		defer c.settle()
		if rivals[i] = p.objects[0].Shelf().blocks.claim(c, 0); rivals[i] != nil {
			return nil
		}
		if err := s.deflate(p); err != nil {
			return err
		}
		c.fill(p.block, p.block.Memory()+refOverhead, p.block.Size()/blockRatio, p.objects[0])
		return nil
	})
	if err != nil {
		return err
	}
	for i, p := range missing {
		if rivals[i] != nil {
			if p.block, err = rivals[i].cell.await(ctx); err == nil && p.block == nil {
				err = s.deflate(p)
			}
			if err != nil {
				return err
			}
		}
		p.items = nil
	}
	return nil
}

func (s *Sender) deflate(p *part) error {
	plain := getBuffer()
	defer putBuffer(plain)
	var r reader
	for i, it := range p.items {
		if i > 0 {
			plain.WriteString(s.form.Separator)
		}
		if err := r.read(it, plain); err != nil {
			return err
		}
	}
	p.block = gzipjoin.Deflate(plain.Bytes())
	return nil
}
