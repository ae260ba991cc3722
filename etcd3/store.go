// Package etcd3 stores Kubernetes objects in etcd, in the format of the stock API server. It is a
// building block of package cacher, which is all that a server needs.
//
// A [Store] is an uncached storage.Interface for one resource, and the source of its cache's feed.
package etcd3

import (
	"context"
	"errors"
	"fmt"
	"math"
	"path"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/etcd3/metrics"
	"k8s.io/apiserver/pkg/storage/storagebackend"

	"github.com/crowsnest/crowsnest/etcd3/internal/conn"
	"github.com/crowsnest/crowsnest/internal/apiwatch"
	"github.com/crowsnest/crowsnest/internal/telemetry"
)

// Pool shares connections between the stores that are opened with it. The zero value is ready to use.
type Pool = conn.Pool

// Config describes one resource's storage.
type Config struct {
	// Storage names the cluster, the codec, and how values are encrypted and compressed.
	Storage *storagebackend.ConfigForResource
	// ResourcePrefix starts every key of the resource, such as "/pods".
	ResourcePrefix string
	// NewFunc returns an empty object of the resource.
	NewFunc func() runtime.Object
	// ReverseKeyFunc finds the name and namespace in a key. Only watches that ask for
	// WatchWithoutPrevKV need it.
	ReverseKeyFunc storage.ReverseKeyFunc
}

func (c Config) validate() error {
	switch {
	case c.Storage == nil:
		return errors.New("the storage configuration is missing")
	case c.Storage.Type != storagebackend.StorageTypeUnset && c.Storage.Type != storagebackend.StorageTypeETCD3:
		return fmt.Errorf("storage Type %q is not supported, only %q", c.Storage.Type, storagebackend.StorageTypeETCD3)
	case len(c.Storage.Transport.ServerList) == 0:
		return errors.New("the storage configuration's Transport.ServerList names no etcd server")
	case c.Storage.Codec == nil:
		return errors.New("the storage configuration has no Codec")
	case c.Storage.CompactionInterval < 0:
		return fmt.Errorf("CompactionInterval must not be negative, got %v", c.Storage.CompactionInterval)
	case !strings.HasPrefix(c.ResourcePrefix, "/") || c.ResourcePrefix == "/":
		return fmt.Errorf("ResourcePrefix must be a slash followed by a name, got %q", c.ResourcePrefix)
	case c.NewFunc == nil:
		return errors.New("NewFunc is missing")
	}
	return nil
}

// Store is one resource in etcd, without a cache.
type Store struct {
	cluster  *conn.Cluster
	resource schema.GroupResource
	// etcd's key is backendPrefix followed by the caller's key, which starts with resourcePrefix.
	backendPrefix  string
	resourcePrefix string
	newFunc        func() runtime.Object
	reverseKey     storage.ReverseKeyFunc

	values values
	leases *leases
	// open ends with Close. Each watch has a place in reading, and is a key of watches, while it uses etcd.
	open    context.Context
	reading *semaphore.Weighted
	watches sync.Map
	// watchLog keeps a thousand watches from logging one outage a thousand times.
	watchLog rate.Sometimes
	keys     atomic.Pointer[storage.KeysFunc]
	close    func()
}

// Open returns the store that config describes. It fails if etcd cannot be reached in 20 seconds.
func Open(p *Pool, config Config) (*Store, error) {
	if err := config.validate(); err != nil {
		return nil, err
	}
	c, release, err := p.Acquire(config.Storage.Transport)
	if err != nil {
		return nil, err
	}
	metrics.Register()
	c.CompactEvery(config.Storage.CompactionInterval)
	s := &Store{
		cluster:        c,
		resource:       config.Storage.GroupResource,
		backendPrefix:  strings.TrimSuffix(path.Join("/", config.Storage.Prefix), "/"),
		resourcePrefix: config.ResourcePrefix,
		newFunc:        config.NewFunc,
		reverseKey:     config.ReverseKeyFunc,
		values:         newValues(config.Storage),
		leases:         newLeases(c.Requests.Lease, config.Storage.LeaseManagerConfig),
		watchLog:       rate.Sometimes{Interval: c.Timeout},
	}
	open, end := context.WithCancel(context.Background())
	s.open, s.reading = open, semaphore.NewWeighted(math.MaxInt64)
	s.close = sync.OnceFunc(func() {
		end()
		_ = s.reading.Acquire(context.Background(), math.MaxInt64) // It fails only with its context.
		release()
	})
	return s, nil
}

// Close ends the store's watches and gives its connections back to the pool. Stop its feeds first.
func (s *Store) Close() { s.close() }

// Versioner implements storage.Interface.
func (s *Store) Versioner() storage.Versioner { return versioner }

// ReadinessCheck implements storage.Interface. An open store is ready.
func (s *Store) ReadinessCheck() error { return nil }

// CompactRevision implements storage.Interface.
func (s *Store) CompactRevision() int64 { return s.cluster.CompactRevision() }

// GetCurrentResourceVersion implements storage.Interface.
func (s *Store) GetCurrentResourceVersion(ctx context.Context) (uint64, error) {
	revision, err := s.currentRevision(ctx)
	return uint64(revision), err
}

func (s *Store) currentRevision(ctx context.Context) (int64, error) {
	start := time.Now()
	revision, err := s.cluster.CurrentRevision(ctx, s.allKeys().Start)
	metrics.RecordEtcdRequest("getCurrentResourceVersion", s.resource, err, start)
	return revision, err
}

// Get implements storage.Interface.
func (s *Store) Get(ctx context.Context, key string, opts storage.GetOptions, out runtime.Object) error {
	etcdKey, err := s.etcdKey(key, false)
	if err != nil {
		return err
	}
	ctx, end := telemetry.Trace(ctx, "Get etcd3", s.resource, key)
	defer end()
	resp, err := s.get(ctx, "get", etcdKey, 0)
	if err != nil {
		return err
	}
	if err := checkNotOlder(resp.Revision, opts.ResourceVersion); err != nil {
		return err
	}
	switch {
	case resp.KV != nil:
	case opts.IgnoreNotFound:
		return runtime.SetZeroValue(out)
	default:
		return storage.NewKeyNotFoundError(etcdKey, resp.Revision)
	}
	plain, _, err := s.values.open(ctx, etcdKey, resp.KV.Value)
	if err != nil {
		err = storage.NewInternalError(err)
	} else {
		err = readInto(ctx, out, func(out runtime.Object) error {
			_, err := s.values.decode(plain, resp.KV.ModRevision, out)
			return err
		})
	}
	if corrupt, ok := errors.AsType[*corruptError](err); ok {
		return storage.NewCorruptObjError(key, corrupt)
	}
	return err
}

func (s *Store) get(ctx context.Context, verb, etcdKey string, revision int64) (kubernetes.GetResponse, error) {
	start := time.Now()
	resp, err := s.cluster.Requests.Kubernetes.Get(ctx, etcdKey, kubernetes.GetOptions{Revision: revision})
	metrics.RecordEtcdRequest(verb, s.resource, err, start)
	return resp, err
}

func (s *Store) etcdKey(key string, recursive bool) (string, error) {
	key, err := storage.PrepareKey(s.resourcePrefix, key, recursive)
	if err != nil {
		return "", err
	}
	return s.backendPrefix + key, nil
}

// allKeys is the range of the whole resource.
func (s *Store) allKeys() conn.Range {
	return conn.RangeOf(s.backendPrefix+strings.TrimSuffix(s.resourcePrefix, "/")+"/", true)
}

// checkNotOlder fails if a read at the revision is older than the client asked for.
func checkNotOlder(revision int64, resourceVersion string) error {
	wanted, err := apiwatch.ParseRevision(resourceVersion)
	if err == nil && wanted > revision {
		return apiwatch.TooLarge(resourceVersion, revision, 0)
	}
	return err
}

// sizeSample is how many values stand for the resource in its average size.
const sizeSample = 100

// EnableResourceSizeEstimation implements storage.Interface. From then on Stats counts what
// keys returns, and averages the stored size of the first hundred objects.
func (s *Store) EnableResourceSizeEstimation(keys storage.KeysFunc) error {
	if keys == nil {
		return errors.New("size estimation needs a KeysFunc")
	}
	if !s.keys.CompareAndSwap(nil, &keys) {
		return errors.New("size estimation is enabled already")
	}
	return nil
}

// Stats implements storage.Interface.
func (s *Store) Stats(ctx context.Context) (storage.Stats, error) {
	listKeys := s.keys.Load()
	if listKeys == nil {
		count, err := s.Count(ctx)
		return storage.Stats{ObjectCount: count}, err
	}
	keys, err := (*listKeys)(ctx)
	if err != nil {
		return storage.Stats{}, err
	}
	var values, bytes int64
	err = s.cluster.Read(ctx, s.cluster.Requests, &conn.Cursor{Resource: s.resource, Keys: s.allKeys(), Paged: true}, sizeSample, func(kvs []*mvccpb.KeyValue) error {
		for _, kv := range kvs {
			values++
			bytes += int64(len(kv.Value))
		}
		return nil
	})
	if err != nil {
		return storage.Stats{}, err
	}
	return storage.Stats{ObjectCount: int64(len(keys)), EstimatedAverageObjectSizeBytes: bytes / max(values, 1)}, nil
}

// Count returns the number of objects. Unlike Stats, it never reads their keys or values.
func (s *Store) Count(ctx context.Context) (int64, error) {
	start := time.Now()
	count, err := s.cluster.Requests.Kubernetes.Count(ctx, s.allKeys().Start, kubernetes.CountOptions{})
	metrics.RecordEtcdRequest("listWithCount", s.resource, err, start)
	return count, err
}
