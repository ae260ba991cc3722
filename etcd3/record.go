package etcd3

import (
	"context"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"k8s.io/apimachinery/pkg/runtime"
)

// Record is one key at one revision, still as stored. [Store.Decode] makes it an object.
type Record struct {
	// Key is the key that the store's callers use, without the backend's prefix.
	Key      string
	Revision int64
	Value    []byte
	// Created and Deleted are set if the key began or ended at this revision.
	Created, Deleted bool
	// Previous is what the key held before. Only [Feed.Past] sets it.
	Previous *Record
}

// recordOverhead is roughly what a record holds beside its key and value.
const recordOverhead = 80

func (r *Record) size() int64 {
	size := int64(recordOverhead + len(r.Key) + len(r.Value))
	if r.Previous != nil {
		size += r.Previous.size()
	}
	return size
}

func sizeOf(records []Record) (bytes int64) {
	for i := range records {
		bytes += records[i].size()
	}
	return bytes
}

// Decode decrypts and decodes a record that is not a deletion. It may call a KMS or a conversion webhook.
func (s *Store) Decode(ctx context.Context, r Record) (runtime.Object, error) {
	return s.values.load(ctx, s.backendPrefix+r.Key, r.Value, r.Revision, s.newFunc())
}

// Scan describes a read of records at one revision.
type Scan struct {
	Key       string
	Recursive bool
	Revision  int64
	// KeysOnly, if set, leaves out the values. Before 3.7 etcd loads them all the same, so it must say
	// how many keys, from one on, have about PageBytes of values.
	KeysOnly func(from string) int64
}

// Scan hands visit the records in key order, a few megabytes at a time.
func (s *Store) Scan(ctx context.Context, scan Scan, visit func([]Record) error) error {
	etcdKey, err := s.etcdKey(scan.Key, scan.Recursive)
	if err != nil {
		return err
	}
	c := &cursor{keys: rangeOf(etcdKey, scan.Recursive), revision: scan.Revision, keysOnly: scan.KeysOnly != nil}
	if c.keysOnly {
		c.pageKeys = func(from string) int64 { return scan.KeysOnly(from[len(s.backendPrefix):]) }
	}
	return s.read(ctx, s.cluster.streams, c, 0, func(kvs []*mvccpb.KeyValue) error {
		records := make([]Record, len(kvs))
		for i, kv := range kvs {
			records[i] = s.record(kv)
		}
		return visit(records)
	})
}

func (s *Store) record(kv *mvccpb.KeyValue) Record {
	return Record{
		Key:      string(kv.Key[len(s.backendPrefix):]),
		Revision: kv.ModRevision,
		Value:    kv.Value,
		Created:  kv.CreateRevision == kv.ModRevision,
	}
}

func (s *Store) change(event *mvccpb.Event) Record {
	r := s.record(event.Kv)
	r.Deleted = event.Type == mvccpb.DELETE
	if event.PrevKv != nil {
		r.Previous = new(s.record(event.PrevKv))
	}
	return r
}
