package watchcache

import (
	"bytes"
	"io"
	"strings"
	"sync"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/runtime"
)

const (
	// maxFrames bounds the frames of one entry, as clients choose the encodings. Further ones are
	// made for each client.
	maxFrames = 16
	// formOverhead is roughly what a form costs beside its content.
	formOverhead = 224
	// decodedForm stands in for an encoding's identifier.
	decodedForm runtime.Identifier = ""
)

// form is an entry's decoded object, or its bytes on the wire in one encoding. The first client
// to ask makes it, while any others wait. It stays on the entry's list until the budget evicts it.
type form struct {
	lease
	entry *Entry
	id    runtime.Identifier
	next  atomic.Pointer[form]

	once   sync.Once
	object runtime.Object
	frame  []byte // nil if encoding failed

	// An evicted object stays listed while lists hold it, since its memory is in use either way.
	borrowers atomic.Int32
	evicted   atomic.Bool
}

// retired takes the place of the forms of an entry that history has let go. Whoever still has such
// an entry makes forms of its own, so that no lease keeps it alive.
var retired = &form{}

// retire ends the leases of the entry's forms, and lets it have no more. A nil entry has none.
func (e *Entry) retire() {
	if e == nil || e.forms.CompareAndSwap(nil, retired) {
		return
	}
	e.origin.mu.Lock()
	defer e.origin.mu.Unlock()
	for f := e.forms.Swap(retired); f != nil; f = f.next.Load() {
		if f.list != nil {
			e.origin.end(&f.lease)
		}
	}
}

// find returns the form, if it is listed, and how many others it passed on the way.
func (e *Entry) find(id runtime.Identifier) (f *form, passed int) {
	for f = e.forms.Load(); f != nil && (f.id != id || f == retired); f = f.next.Load() {
		passed++
	}
	return f, passed
}

// claim returns the listed form, which may be yet to be made, or nil if it is not to be kept.
func (e *Entry) claim(id runtime.Identifier) *form {
	if e.forms.Load() == retired {
		return nil
	}
	f, _ := e.find(id)
	if f != nil {
		f.Touch()
		return f
	}
	if isTable(id) {
		return nil
	}
	e.origin.mu.Lock()
	defer e.origin.mu.Unlock()
	first := e.forms.Load()
	f, others := e.find(id)
	if f != nil || first == retired || others >= maxFrames && id != decodedForm {
		return f
	}
	f = &form{lease: lease{origin: e.origin}, entry: e, id: id}
	if f.next.Store(first); !e.forms.CompareAndSwap(first, f) {
		return nil // It has just been retired.
	}
	return f
}

// isTable recognizes the watch handler's identifier for Table output. Such frames cannot be
// shared: cells like Age depend on the moment, and the handler stops sending column headers
// only if it gets to encode the first event itself.
func isTable(id runtime.Identifier) bool { return strings.Contains(string(id), "Kind=Table") }

func (f *form) unlist() {
	f.origin.mu.Lock()
	defer f.origin.mu.Unlock()
	for link := &f.entry.forms; link.Load() != nil; link = &link.Load().next {
		if link.Load() == f {
			link.Store(f.next.Load())
			return
		}
	}
}

// Evict implements ready.Tenant.
func (f *form) Evict() {
	f.evicted.Store(true)
	if f.borrowers.Load() == 0 {
		f.unlist()
	}
}

// Gone implements ready.Tenant.
func (f *form) Gone() bool { return f.entry.forms.Load() == retired }

// decode makes the decoded form, unless that has been done. Without keep, it goes with its last
// borrower. So does an object that hardly packs, which would otherwise be held twice.
func (f *form) decode(keep bool) {
	f.once.Do(func() {
		var size int
		f.object, size = f.entry.view()
		if keep && !hardlyPacks(int(f.entry.size()), size) {
			f.start(f, &f.origin.decodedBytes, formOverhead+size)
		} else {
			f.Evict()
		}
	})
}

// hardlyPacks leaves out small objects, whose size is mostly that of their entry.
func hardlyPacks(packed, unpacked int) bool { return packed > 2<<10 && 2*packed > unpacked }

// writeFrame writes the entry in one encoding, which render produces if no frame is at hand.
// The frame goes out in a single Write, because framers and websockets make a message of each.
func (e *Entry) writeFrame(id runtime.Identifier, render func(io.Writer) error, w io.Writer) error {
	var f *form
	if id != decodedForm {
		f = e.claim(id)
	}
	if f == nil {
		e.origin.metrics.FrameMisses.Inc()
		return render(w)
	}
	var err error
	lookups := e.origin.metrics.FrameHits
	f.once.Do(func() {
		lookups = e.origin.metrics.FrameMisses
		err = f.encode(render)
	})
	lookups.Inc()
	switch {
	case err != nil:
		return err
	case f.frame == nil:
		// The failure was another client's, and may have been of its own making.
		return render(w)
	}
	_, err = w.Write(f.frame)
	return err
}

// encode renders into memory, so that those who wait for the frame never wait for a socket.
func (f *form) encode(render func(io.Writer) error) error {
	defer func() {
		if f.frame == nil {
			f.unlist()
		}
	}()
	var buf bytes.Buffer
	if err := render(&buf); err != nil {
		return err
	}
	if f.frame = buf.Bytes(); f.frame != nil {
		f.start(f, &f.origin.frameBytes, formOverhead+cap(f.frame))
	}
	return nil
}
