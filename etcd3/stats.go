package etcd3

import (
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/etcd3/metrics"

	"github.com/crowsnest/crowsnest/etcd3/internal/conn"
)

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
		start := time.Now()
		count, err := s.cluster.Requests.Kubernetes.Count(ctx, s.allKeys().Start, kubernetes.CountOptions{})
		metrics.RecordEtcdRequest("listWithCount", s.resource, err, start)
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
