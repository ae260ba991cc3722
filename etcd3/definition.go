package etcd3

import (
	"context"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage/etcd3/metrics"
)

// definitionPrefix is where apiextensions-apiserver keeps definitions, under the same backend
// prefix as the resources that they define.
const definitionPrefix = "/apiextensions.k8s.io/customresourcedefinitions/"

// DefinedAt returns the revision at which a custom resource's definition last changed. Before it,
// the same stored values may have decoded to other objects. It is 0 for any other resource, and
// if the definition is absent or etcd's user may not read it.
func (s *Store) DefinedAt(ctx context.Context) (int64, error) {
	if _, custom := s.newFunc().(runtime.Unstructured); !custom || s.resource.Group == "" {
		return 0, nil
	}
	start := time.Now()
	resp, err := s.cluster.requests.KV.Get(ctx, s.backendPrefix+definitionPrefix+s.resource.String(), clientv3.WithKeysOnly())
	metrics.RecordEtcdRequest("get", s.resource, err, start)
	switch {
	case denied(err):
		return 0, nil
	case err != nil || len(resp.Kvs) == 0:
		return 0, err
	}
	return resp.Kvs[0].ModRevision, nil
}
