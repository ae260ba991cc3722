package entry

import (
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/internal/compact"
)

// packFrom is how many stored bytes a Scratch takes before it packs. A short list is not worth it.
const packFrom = 64 << 10

// Scratch makes entries that belong to one list, and to no cache. They have no labels, fields or names,
// and nothing keeps their encoded bytes.
type Scratch struct {
	packer          *compact.Packer
	unpacked        bool
	stored, headers int64
}

// NewScratch returns one that has made nothing. onMismatch is called if packing fails a check.
func NewScratch(config Config, onMismatch func()) *Scratch {
	return &Scratch{packer: config.newPacker(onMismatch), unpacked: config.whyUnpacked() != nil}
}

// New makes an entry of obj, which the caller gives up.
func (s *Scratch) New(key string, revision int64, storedSize int, obj runtime.Object) *Entry {
	text := key + blankText
	e := &Entry{text: text, key: text[:len(key)], revision: revision, storedSize: int64(storedSize)}
	if s.stored += e.storedSize; s.unpacked || s.stored <= packFrom {
		e.packed = compact.KeepDecoded(obj)
	} else {
		e.packed = s.packer.Pack(e.identity(), obj, nil)
	}
	e.slot.Retire()
	s.packer.Hold(e.packed)
	s.headers += e.headerSize()
	return e
}

// Bytes is the memory of all the entries.
func (s *Scratch) Bytes() int64 { return s.headers + int64(s.packer.Size()) }
