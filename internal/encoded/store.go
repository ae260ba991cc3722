package encoded

import (
	"context"
	"crypto/sha256"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"weak"

	"github.com/crowsnest/crowsnest/internal/memory"
)

const (
	// keepRatio is the least by which a chunk of several objects must shrink to be kept, as it would
	// otherwise be another copy of them in each format. Its first object has no neighbour to be
	// compressed against, and gets an allowance.
	keepRatio          = 2
	firstItemAllowance = 2 << 10
	// These are roughly what a cached chunk costs beside its bytes, and each reference to it.
	chunkOverhead = 384
	refOverhead   = 32
)

// role says what an object's chunk is for. An object has at most one for each role and format.
type role uint8

const (
	asFrame        role = iota // the object's own event
	asDeletedFrame             // the event that removes it, which has a later revision
	// These are the same two, for gzip clients.
	asDeflatedFrame
	asDeflatedDeletedFrame
	asInitialFrame // its initial event, in a FrameSet
	asItem         // its bytes for a Sender
	asBlock        // the run that starts with it
	// asPartialBlock is a run that is peculiar to one selection. It has a role of its own, so that no
	// selector can push out what everyone uses.
	asPartialBlock
)

func (r role) isFrame() bool { return r <= asDeflatedDeletedFrame }

// Config describes a Store.
type Config struct {
	// Idle is how long frames, frame sets and partial blocks are kept without use.
	Idle time.Duration
	// Confidential keeps no chunk of several objects, in which one would outlive its deletion.
	Confidential bool
	// FrameHits and FrameMisses count the frames that were found, and those that were encoded.
	FrameHits, FrameMisses interface{ Add(float64) }
}

// Store has the chunks of one cache.
//
// Each object's [Slot] lists the chunks that it is in, and each chunk lists those slots. Whoever finds
// no chunk claims one: it links an empty chunk to the slots, encodes without waiting for another chunk
// or for a client, and completes it. Others wait for that. A chunk is removed when the budget evicts
// it, or when its last slot lets go of it.
//
// Slots change under the lock, but are read without it, as every watcher does that for every event.
type Store struct {
	config Config
	budget *memory.Budget

	mu             sync.Mutex // guards the fields below, changes to slots, and cachedChunk.slots
	frames, shared *memory.LRU[*cachedChunk]
	closed         bool
}

// Slot is where an object's chunks are found. The zero value is empty.
type Slot struct{ refs atomic.Pointer[ref] }

// ref is an object's place in a chunk, and an element of a list that never changes.
type ref struct {
	*cachedChunk
	next  *ref
	index int32
	role  role
}

// retired is the list of a slot that takes no more chunks.
var retired = &ref{cachedChunk: &cachedChunk{}}

// cachedChunk is a chunk in the store, or the promise of one.
type cachedChunk struct {
	format string
	role   role
	digest [sha256.Size]byte // of a block's members

	// done is closed once kept or transient is set, or the encoder has failed. A transient chunk lasts
	// for as long as some sender holds it.
	done      chan struct{}
	kept      *chunk
	transient weak.Pointer[chunk]

	slots []*Slot // one for each ref
	item  memory.Item[*cachedChunk]
}

// NewStore returns an empty store, which charges the tracker.
func NewStore(config Config, tracker *memory.Tracker) *Store {
	s := &Store{config: config, budget: tracker.Budget}
	open := func(kind memory.Kind) (lru *memory.LRU[*cachedChunk]) {
		account := tracker.Open(kind, func(target int64) { s.inSteps(func() bool { return lru.Shrink(target) }) })
		return memory.NewLRU(account, config.Idle, s.remove)
	}
	s.frames, s.shared = open(memory.Frames), open(memory.Shared)
	return s
}

// Supersede is for an object that has a later version. It keeps its frames for the watchers that are
// behind, but must not keep its neighbours' old bytes alive.
func (s *Store) Supersede(slot *Slot) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unlink(slot, func(r *ref) bool { return !r.role.isFrame() })
}

// Retire is for an object that the cache has let go. Whoever still has it encodes for itself.
func (s *Store) Retire(slot *Slot) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unlink(slot, func(*ref) bool { return true })
	slot.Retire()
}

// Retire is for an object that no store knows, and must come before any use.
func (slot *Slot) Retire() { slot.refs.Store(retired) }

// Confidential reports whether the bytes of lists are made anew for each.
func (s *Store) Confidential() bool { return s.config.Confidential }

// Sweep evicts what is idle. It is for one goroutine at a time.
func (s *Store) Sweep() {
	s.inSteps(s.frames.Sweep)
	s.inSteps(s.shared.Sweep)
}

// Close removes all chunks, and keeps no more.
func (s *Store) Close() {
	s.inSteps(func() bool {
		s.closed = true
		return s.frames.Shrink(0) || s.shared.Shrink(0)
	})
}

// inSteps repeats step under the lock, and lets go of that in between.
func (s *Store) inSteps(step func() (more bool)) {
	for more := true; more; {
		s.mu.Lock()
		more = step()
		s.mu.Unlock()
	}
}

func (s *Store) lru(c *cachedChunk) *memory.LRU[*cachedChunk] {
	if c.role.isFrame() {
		return s.frames
	}
	return s.shared
}

func (slot *Slot) find(format string, role role) *ref {
	for r := slot.refs.Load(); r != nil && r != retired; r = r.next {
		if r.role == role && r.format == format {
			return r
		}
	}
	return nil
}

func newCachedChunk(format string, role role) *cachedChunk {
	return &cachedChunk{format: format, role: role, done: make(chan struct{})}
}

// peek returns the chunk, which is nil if it was lost, and whether its maker has finished.
func (c *cachedChunk) peek() (_ *chunk, done bool) {
	select {
	case <-c.done:
		if c.kept != nil {
			return c.kept, true
		}
		return c.transient.Value(), true
	default:
		return nil, false
	}
}

// load returns the chunk of a ref, which may be nil, if it is there now.
func (s *Store) load(r *ref) *chunk {
	if r == nil {
		return nil
	}
	data, _ := r.peek()
	if data != nil {
		s.lru(r.cachedChunk).Touch(&r.item)
	}
	return data
}

// await is load, once the chunk's maker has finished.
func (s *Store) await(ctx context.Context, r *ref) (*chunk, error) {
	select {
	case <-r.done:
		return s.load(r), nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// claim links the slot to a new chunk and returns nil, or returns the ref to one that will do as well.
func (s *Store) claim(slot *Slot, c *cachedChunk, index int) *ref {
	s.mu.Lock()
	defer s.mu.Unlock()
	if other := slot.find(c.format, c.role); other != nil && (c.role < asBlock || other.digest == c.digest) {
		if data, done := other.peek(); data != nil || !done {
			return other
		}
	}
	if !c.role.isFrame() || slot.frames() < maxFrames {
		s.link(slot, c, c.role, index)
	}
	return nil
}

// complete ends a claim, with a chunk or without. It does nothing the second time. run is the members
// of a block that is to last, which takes the place of their items so that a format is held once.
func (s *Store) complete(c *cachedChunk, data *chunk, run []Object) {
	if _, done := c.peek(); done {
		return
	}
	size := chunkOverhead
	switch {
	case data == nil:
	case c.role.isFrame() || !s.config.Confidential && data.memory() <= data.size()/keepRatio+firstItemAllowance:
		c.kept, size = data, size+data.memory()
	default:
		c.transient = weak.Make(data)
	}

	s.mu.Lock()
	if len(run) > 0 && (c.kept != nil || c.role == asItem) {
		s.link(run[0].Slot(), c, asBlock, 0)
		for i, o := range run {
			s.link(o.Slot(), c, asItem, i)
		}
	}
	if data == nil || s.closed {
		s.remove(c)
	} else if len(c.slots) > 0 {
		lasting := c.kept != nil && (c.role == asItem || c.role == asBlock)
		s.lru(c).Add(&c.item, c, int64(size+refOverhead*len(c.slots)), !lasting)
	}
	close(c.done)
	s.mu.Unlock()
	s.budget.Enforce()
}

// link puts c in the place of the slot's chunk of that format and role. It needs mu, as do the two below.
func (s *Store) link(slot *Slot, c *cachedChunk, role role, index int) {
	if slot.refs.Load() != retired {
		s.unlink(slot, func(r *ref) bool { return r.role == role && r.format == c.format })
		slot.refs.Store(&ref{cachedChunk: c, next: slot.refs.Load(), index: int32(index), role: role})
		c.slots = append(c.slots, slot)
	}
}

func (s *Store) unlink(slot *Slot, unwanted func(*ref) bool) {
	var without func(*ref) *ref
	without = func(r *ref) *ref {
		if r == nil || r == retired {
			return r
		}
		rest := without(r.next)
		if unwanted(r) {
			i := slices.Index(r.slots, slot)
			if r.slots = slices.Delete(r.slots, i, i+1); len(r.slots) == 0 {
				s.lru(r.cachedChunk).Remove(&r.item)
			}
			return rest
		}
		if rest != r.next {
			r = &ref{cachedChunk: r.cachedChunk, next: rest, index: r.index, role: r.role}
		}
		return r
	}
	slot.refs.Store(without(slot.refs.Load()))
}

func (s *Store) remove(c *cachedChunk) {
	for len(c.slots) > 0 {
		s.unlink(c.slots[0], func(r *ref) bool { return r.cachedChunk == c })
	}
}
