package encoded

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"math"
	goruntime "runtime"
	"runtime/debug"
	"slices"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/internal/worker"
)

// job finds or makes the bytes of some runs, in one format.
type job struct {
	Format
	store *Store
	role  role  // of its items
	meter Meter // may be nil
	runs  []encodedRun
}

// encodedRun is a run with its bytes: a block, or else the items.
type encodedRun struct {
	run
	whole *chunk // has the block
	items []item
}

func (r *encodedRun) blockRole() role {
	if r.partial {
		return asPartialBlock
	}
	return asBlock
}

// miss is an object that has no item yet.
type miss struct {
	object Object
	item   *item
	// pending is set if another job is encoding the object.
	pending *ref
}

// chunkPlan is the misses that make one chunk.
type chunkPlan struct {
	misses []*miss
	weight int
	// run is set if the misses are all of its objects, so that their chunk may be its block.
	run *encodedRun
}

func appendPlans(plans []chunkPlan, misses []*miss) []chunkPlan {
	for some, weight := range splitEvenly(misses, func(m *miss) int { return weigh(m.object) }, chunkLen) {
		plans = append(plans, chunkPlan{misses: some, weight: weight})
	}
	return plans
}

// findBlocks gives the runs the blocks that are there.
func (j *job) findBlocks() {
	for i := range j.runs {
		p := &j.runs[i]
		if r := p.objects[0].Slot().find(j.ID, p.blockRole()); r != nil && r.digest == p.digest {
			p.whole = j.store.load(r)
		}
	}
}

// loadItems gives items to the runs that have no block, and encodes those that nobody else does.
// With gzip, a run that has to be encoded whole gets its block at once, unless it is partial.
func (j *job) loadItems(ctx context.Context, gzip bool) error {
	var plans []chunkPlan
	var misses, unplanned []*miss
	for i := range j.runs {
		p := &j.runs[i]
		if p.whole != nil {
			continue
		}
		p.items = make([]item, len(p.objects))
		before := len(misses)
		for k, o := range p.objects {
			r := o.Slot().find(j.ID, j.role)
			if data := j.store.load(r); data != nil {
				p.items[k] = item{chunk: data, index: int(r.index)}
			} else {
				misses = append(misses, &miss{object: o, item: &p.items[k]})
			}
		}
		if own := misses[before:]; gzip && !p.partial && len(own) == len(p.objects) {
			plans, unplanned = append(appendPlans(plans, unplanned), chunkPlan{misses: own, weight: p.weight, run: p}), nil
		} else {
			unplanned = append(unplanned, own...)
		}
	}
	if err := inBatches(appendPlans(plans, unplanned), j.claimAndEncode); err != nil {
		return err
	}

	var lost []*miss // Another job may fail.
	for _, m := range misses {
		if m.pending != nil {
			data, err := j.store.await(ctx, m.pending)
			if err != nil {
				return err
			}
			*m.item = item{chunk: data, index: int(m.pending.index)}
		}
		if m.item.chunk == nil {
			lost = append(lost, m)
		}
	}
	return inBatches(appendPlans(nil, lost), func(batch []chunkPlan) error {
		_, err := j.makeChunks(batch)
		return err
	})
}

func inBatches(plans []chunkPlan, do func(batch []chunkPlan) error) error {
	var batches [][]chunkPlan
	for batch := range split(slices.Values(plans), func(p chunkPlan) int { return p.weight }, batchWeight, math.MaxInt) {
		batches = append(batches, batch)
	}
	return inParallel(len(batches), func(i int) error { return do(batches[i]) })
}

// claimAndEncode encodes what it can claim of the batch. Claiming a batch only when its time has come
// lets concurrent jobs divide a stage between them.
func (j *job) claimAndEncode(batch []chunkPlan) error {
	var claims []*cachedChunk
	var claimed []chunkPlan
	for _, p := range batch {
		c := newCachedChunk(j.ID, j.role)
		var mine chunkPlan
		for _, m := range p.misses {
			if m.pending = j.store.claim(m.object.Slot(), c, len(mine.misses)); m.pending == nil {
				mine.misses = append(mine.misses, m)
			}
		}
		if len(mine.misses) == len(p.misses) {
			mine.run = p.run
		}
		if len(mine.misses) > 0 {
			defer j.store.complete(c, nil, nil)
			claims, claimed = append(claims, c), append(claimed, mine)
		}
	}
	chunks, err := j.makeChunks(claimed)
	for i, data := range chunks {
		var run []Object
		if data.block != nil {
			run, claims[i].digest = claimed[i].run.objects, claimed[i].run.digest
		}
		j.store.complete(claims[i], data, run)
	}
	return err
}

// makeChunks carries out the plans with one call of the encoder, and gives each miss its item.
func (j *job) makeChunks(plans []chunkPlan) ([]*chunk, error) {
	var objects []runtime.Object
	for _, p := range plans {
		for _, m := range p.misses {
			objects = append(objects, m.object.Object())
		}
	}
	if len(objects) == 0 {
		return nil, nil
	}
	scratch := GetBuffer()
	defer PutBuffer(scratch)
	encoded, err := j.encode(objects, scratch)
	if err != nil {
		return nil, err
	}
	if j.meter != nil {
		j.meter.Encoded(len(encoded))
	}
	chunks := make([]*chunk, len(plans))
	for i, p := range plans {
		items := encoded[:len(p.misses)]
		if encoded = encoded[len(items):]; p.run != nil && !slices.ContainsFunc(items, exceedsDeflateWindow) {
			chunks[i] = newBlock(items, j.Separator)
			p.run.whole, p.run.items = chunks[i], nil
		} else {
			chunks[i] = newChunk(items)
		}
		for k, m := range p.misses {
			*m.item = item{chunk: chunks[i], index: k}
		}
	}
	return chunks, nil
}

func (j *job) encode(objects []runtime.Object, scratch *bytes.Buffer) ([][]byte, error) {
	encoded, err := j.Encode(objects, scratch)
	if err == nil && len(encoded) != len(objects) {
		return nil, fmt.Errorf("%w: %d objects were encoded as %d", ErrMismatch, len(objects), len(encoded))
	}
	return encoded, err
}

// makeBlocks turns the runs' items into blocks, unless another job does.
func (j *job) makeBlocks(ctx context.Context) error {
	var missing []*encodedRun
	for i := range j.runs {
		if j.runs[i].whole == nil {
			missing = append(missing, &j.runs[i])
		}
	}
	pending := make([]*ref, len(missing))
	err := inParallel(len(missing), func(i int) (err error) {
		p := missing[i]
		c, run := newCachedChunk(j.ID, p.blockRole()), p.objects
		if c.digest = p.digest; p.partial {
			run = nil
		}
		if pending[i] = j.store.claim(p.objects[0].Slot(), c, 0); pending[i] == nil {
			defer func() { j.store.complete(c, p.whole, run) }()
			p.whole, err = j.deflate(p.items)
		}
		return err
	})
	for i, p := range missing {
		if err == nil && pending[i] != nil {
			p.whole, err = j.store.await(ctx, pending[i])
		}
		if err == nil && p.whole == nil {
			p.whole, err = j.deflate(p.items)
		}
		p.items = nil
	}
	return err
}

func (j *job) deflate(items []item) (*chunk, error) {
	plain := GetBuffer()
	defer PutBuffer(plain)
	texts, err := readAll(items, plain)
	if err != nil {
		return nil, err
	}
	return newBlock(texts, j.Separator), nil
}

// helpers counts the goroutines that work for senders beside the senders' own. Together they are
// fewer than the cores, so that a crowd of requests decodes little more than a batch each.
var helpers atomic.Int64

// inParallel calls do(0) to do(n-1), on the caller's goroutine and on any helpers that are to be had.
func inParallel(n int, do func(i int) error) error {
	started := 0
	for ; started < n-1; started++ {
		if helpers.Add(1) >= int64(goruntime.GOMAXPROCS(0)) {
			helpers.Add(-1)
			break
		}
	}
	defer helpers.Add(-int64(started))
	errs := make([]error, n)
	worker.For(n, 1+started, func(i int) {
		// A panic in an encoder costs the server one request. On a helper it would end the process.
		defer func() {
			if cause := recover(); cause != nil {
				errs[i] = fmt.Errorf("panic while encoding: %v\n%s", cause, debug.Stack())
			}
		}()
		errs[i] = do(i)
	})
	return cmp.Or(errs...)
}
