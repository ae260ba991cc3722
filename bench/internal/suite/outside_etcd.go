package suite

import (
	"cmp"
	"log"
	"slices"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/crowsnest/crowsnest/bench/internal/check"
	"github.com/crowsnest/crowsnest/bench/internal/dataset"
)

const (
	maxBatch      = 1000
	maxBatchBytes = 1 << 20
	writers       = 4
	otherKey      = "/others/one"
)

// stored is the driver's copy of what etcd holds of a dataset. A contender asks for one write at a time.
type stored struct {
	values [][]byte
	stamps []check.Stamp
	// bytes is the size of all values, and largest that of one.
	bytes, largest int
	// updates counts the status updates that the values have had.
	updates int
}

// load puts a dataset in etcd the first time that it is asked for.
func (o *Outside) load(d dataset.Dataset) (*stored, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if s := o.stored[d]; s != nil {
		return s, nil
	}
	s := &stored{values: make([][]byte, d.Objects), stamps: make([]check.Stamp, d.Objects)}
	if err := o.generate(s, d); err != nil {
		return nil, err
	}
	if _, err := o.write(s, Writes{Dataset: d, Indexes: sequence(d.Objects, d.Objects), Batched: true}); err != nil {
		return nil, err
	}
	log.Printf("    loaded %d objects of %d bytes", d.Objects, s.bytes/d.Objects)
	o.stored[d] = s
	return s, nil
}

// forget has the dataset loaded again for the next process, since one that failed may have left it half written.
func (o *Outside) forget(d dataset.Dataset) {
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.stored, d)
}

func (o *Outside) generate(s *stored, d dataset.Dataset) error {
	err := parallel(writers, func(writer int) (err error) {
		for i := writer; i < d.Objects && err == nil; i += writers {
			s.values[i], err = o.corpus.Updated(d, check.Stamp{Index: i}, s.updates)
		}
		return err
	})
	s.bytes = 0
	for _, value := range s.values {
		s.bytes, s.largest = s.bytes+len(value), max(s.largest, len(value))
	}
	return err
}

// PrepareStatusUpdate makes the next write of each object a status update. The caller must write them all.
func (o *Outside) PrepareStatusUpdate(d dataset.Dataset, _ *None) error {
	s, err := o.load(d)
	if err != nil {
		return err
	}
	s.updates++
	return o.generate(s, d)
}

func (o *Outside) key(d dataset.Dataset, i int) string { return d.Key(o.corpus.Name(d, i)) }

// Load makes sure that the dataset is in etcd.
func (o *Outside) Load(d dataset.Dataset, _ *None) error {
	_, err := o.load(d)
	return err
}

// Stamps returns the current stamp of every object.
func (o *Outside) Stamps(d dataset.Dataset, stamps *[]check.Stamp) error {
	s, err := o.load(d)
	if err == nil {
		*stamps = s.stamps
	}
	return err
}

// Writes names objects to rewrite, each with a new stamp.
type Writes struct {
	Dataset dataset.Dataset
	Indexes []int
	// PerSecond, unless zero, paces a single writer. Otherwise several write as fast as they can,
	// and no index may occur twice.
	PerSecond int
	// Batched puts many writes in one revision.
	Batched bool
}

// Values returns the stored values of the objects that w names.
func (o *Outside) Values(w Writes, values *[][]byte) error {
	s, err := o.load(w.Dataset)
	if err != nil {
		return err
	}
	for _, i := range w.Indexes {
		*values = append(*values, s.values[i])
	}
	return nil
}

// Paths returns the URL paths of the objects that w names.
func (o *Outside) Paths(w Writes, paths *[]string) error {
	for _, i := range w.Indexes {
		*paths = append(*paths, w.Dataset.Path(o.corpus.Name(w.Dataset, i)))
	}
	return nil
}

// Write rewrites objects straight in etcd, and returns their stamps in the order of commit.
func (o *Outside) Write(w Writes, stamps *[]check.Stamp) error {
	s, err := o.load(w.Dataset)
	if err == nil {
		*stamps, err = o.write(s, w)
	}
	return err
}

func (o *Outside) write(s *stored, w Writes) ([]check.Stamp, error) {
	size, concurrency, interval := 1, writers, time.Duration(0)
	if w.Batched {
		size = min(maxBatch, max(maxBatchBytes/s.largest, 1))
	}
	if w.PerSecond > 0 {
		concurrency, interval = 1, time.Second/time.Duration(w.PerSecond)
	}
	type commit struct {
		revision int64
		stamps   []check.Stamp
	}
	batches := slices.Collect(slices.Chunk(w.Indexes, size))
	commits := make([]commit, len(batches))
	start := time.Now()
	err := parallel(concurrency, func(writer int) error {
		for b := writer; b < len(batches); b += concurrency {
			time.Sleep(time.Until(start.Add(time.Duration(b) * interval)))
			var puts []clientv3.Op
			for _, i := range batches[b] {
				s.stamps[i] = check.Stamp{Index: i, Written: time.Now().UnixNano()}
				s.stamps[i].Replace(s.values[i])
				commits[b].stamps = append(commits[b].stamps, s.stamps[i])
				puts = append(puts, clientv3.OpPut(o.key(w.Dataset, i), string(s.values[i])))
			}
			response, err := o.etcd.Txn(o.ctx).Then(puts...).Commit()
			if err != nil {
				return err
			}
			commits[b].revision = response.Header.Revision
		}
		return nil
	})
	slices.SortFunc(commits, func(a, b commit) int { return cmp.Compare(a.revision, b.revision) })
	var stamps []check.Stamp
	for _, c := range commits {
		stamps = append(stamps, c.stamps...)
	}
	return stamps, err
}

// Churn writes a key of another resource 200 times a second, for a while.
func (o *Outside) Churn(duration time.Duration, _ *None) error {
	ticker := time.NewTicker(time.Second / 200)
	defer ticker.Stop()
	for start := time.Now(); time.Since(start) < duration; <-ticker.C {
		if _, err := o.etcd.Put(o.ctx, otherKey, "value"); err != nil {
			return err
		}
	}
	return nil
}

// PassRevision returns etcd's revision, and moves on to the next.
func (o *Outside) PassRevision(_ None, revision *int64) error {
	response, err := o.etcd.Put(o.ctx, otherKey, "value")
	if err == nil {
		*revision = response.Header.Revision - 1
	}
	return err
}
