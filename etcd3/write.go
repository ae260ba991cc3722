package etcd3

import (
	"bytes"
	"context"
	"errors"
	"reflect"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/etcd3/metrics"
	"k8s.io/apiserver/pkg/storage/value"

	"github.com/crowsnest/crowsnest/internal/telemetry"
)

// Errors from callbacks, from etcd and of type *storage.StorageError are never wrapped here:
// the registry tells them apart by identity and by type assertion.

// Create implements storage.Interface.
func (s *Store) Create(ctx context.Context, key string, obj, out runtime.Object, ttl uint64) error {
	etcdKey, err := s.etcdKey(key, false)
	if err != nil {
		return err
	}
	ctx, end := telemetry.Trace(ctx, "Create etcd3", s.resource, key)
	defer end()
	if revision, err := versioner.ObjectResourceVersion(obj); err == nil && revision != 0 {
		return storage.ErrResourceVersionSetOnCreate
	}
	plain, err := s.values.encode(obj)
	if err != nil {
		return err
	}
	resp, err := (&write{store: s, etcdKey: etcdKey}).create(ctx, plain, ttl)
	switch {
	case err != nil:
		return err
	case !resp.Succeeded:
		return storage.NewKeyExistsError(etcdKey, 0)
	case out != nil:
		_, err = s.values.decode(plain, resp.Revision, out)
	}
	return err
}

// GuaranteedUpdate implements storage.Interface. It takes ownership of suggestion.
func (s *Store) GuaranteedUpdate(ctx context.Context, key string, destination runtime.Object, ignoreNotFound bool,
	preconditions *storage.Preconditions, tryUpdate storage.UpdateFunc, suggestion runtime.Object,
) error {
	w, err := s.newWrite(key, destination, "updateGet")
	if err != nil {
		return err
	}
	ctx, end := telemetry.Trace(ctx, "GuaranteedUpdate etcd3", s.resource, key)
	defer end()
	state, err := w.begin(ctx, suggestion, ignoreNotFound)
	if err != nil {
		return err
	}
	return storage.GuaranteedUpdate(ctx, w, w.etcdKey, destination, ignoreNotFound, preconditions, tryUpdate, state)
}

// Delete implements storage.Interface. It takes ownership of suggestion.
func (s *Store) Delete(ctx context.Context, key string, out runtime.Object, preconditions *storage.Preconditions,
	validateDeletion storage.ValidateObjectFunc, suggestion runtime.Object, opts storage.DeleteOptions,
) error {
	w, err := s.newWrite(key, out, "deleteGet")
	if err != nil {
		return err
	}
	ctx, end := telemetry.Trace(ctx, "Delete etcd3", s.resource, key)
	defer end()
	if opts.ExpectTransformOrDecodeError && s.values.reportCorrupt {
		w.onlyCorrupt, suggestion = true, nil
	}
	state, err := w.begin(ctx, suggestion, false)
	if err != nil {
		return err
	}
	return storage.ConditionalDelete(ctx, w, w.etcdKey, out, preconditions, validateDeletion, state)
}

// UpdateOnce implements storage.Interface.
func (s *Store) UpdateOnce(ctx context.Context, key string, from *storage.ObjState, obj runtime.Object, ttl uint64,
	destination runtime.Object, ignoreNotFound bool,
) (*storage.ObjState, error) {
	w, err := s.newWrite(key, destination, "updateGet")
	if err != nil {
		return nil, err
	}
	state, _, err := w.UpdateOnce(ctx, from, obj, ttl, destination, ignoreNotFound)
	return state, err
}

// DeleteOnce implements storage.Interface.
func (s *Store) DeleteOnce(ctx context.Context, key string, from *storage.ObjState, out runtime.Object) error {
	w, err := s.newWrite(key, out, "deleteGet")
	if err != nil {
		return err
	}
	_, _, err = w.DeleteOnce(ctx, from, out)
	return err
}

// write makes the attempts that upstream's retry loops ask for, on one key.
type write struct {
	store    *Store
	etcdKey  string
	like     runtime.Object // states hold objects of this one's type
	readVerb string
	// retries makes a conflict return the key's new state, for another attempt. Otherwise it is an error.
	retries bool
	// onlyCorrupt is set for an unsafe deletion, which must find the value unreadable.
	onlyCorrupt bool
}

func (s *Store) newWrite(key string, out runtime.Object, readVerb string) (*write, error) {
	etcdKey, err := s.etcdKey(key, false)
	if err != nil {
		return nil, err
	}
	return &write{store: s, etcdKey: etcdKey, like: out, readVerb: readVerb}, checkPointer(out)
}

// begin returns the state that a retry loop starts from. One made from a suggestion is not
// marked current, so the loop accepts no refusal before it has asked etcd.
func (w *write) begin(ctx context.Context, suggestion runtime.Object, ignoreNotFound bool) (*storage.ObjState, error) {
	w.retries = true
	if suggestion == nil {
		return w.GetCurrentState(ctx, ignoreNotFound)
	}
	return storage.GetStateFromObject(versioner, w.store.values.codec, suggestion, false)
}

func (w *write) GetCurrentState(ctx context.Context, ignoreNotFound bool) (*storage.ObjState, error) {
	resp, err := w.store.get(ctx, w.readVerb, w.etcdKey, 0)
	if err != nil {
		return nil, err
	}
	return w.stateOf(ctx, resp.KV, resp.Revision, ignoreNotFound)
}

func (w *write) UpdateOnce(ctx context.Context, from *storage.ObjState, obj runtime.Object, ttl uint64,
	destination runtime.Object, ignoreNotFound bool,
) (*storage.ObjState, bool, error) {
	plain, err := w.store.values.encode(obj)
	if err != nil {
		return from, false, err
	}
	// Whether a write can be skipped depends on the stored bytes and on today's keys, and a
	// suggestion shows neither.
	if !from.FromStorage && !from.Stale && bytes.Equal(plain, from.Data) {
		if from, err = w.GetCurrentState(ctx, ignoreNotFound); err != nil {
			return nil, false, err
		}
		if !bytes.Equal(plain, from.Data) {
			if !w.retries {
				err = storage.NewResourceVersionConflictsError(w.etcdKey, from.Rev)
			}
			return from, false, err
		}
	}
	revision := from.Rev
	if from.Stale || !bytes.Equal(plain, from.Data) {
		resp, err := w.put(ctx, "update", plain, from.Rev, ttl)
		if err != nil {
			return from, false, err
		}
		if !resp.Succeeded {
			return w.conflict(ctx, resp.KV, resp.Revision, ignoreNotFound)
		}
		revision = resp.Revision
	}
	_, err = w.store.values.decode(plain, revision, destination)
	return from, err == nil, err
}

func (w *write) DeleteOnce(ctx context.Context, from *storage.ObjState, out runtime.Object) (*storage.ObjState, bool, error) {
	// kine reports success at any revision for a key whose deletion it has compacted. Asking afterwards
	// whether the key was there would not do, as its NATS driver may have forgotten by then.
	if !from.FromStorage && w.store.cluster.Dialect().Kine {
		current, err := w.store.get(ctx, w.readVerb, w.etcdKey, 0)
		if err != nil {
			return from, false, err
		}
		if current.KV == nil || current.KV.ModRevision != from.Rev {
			return w.conflict(ctx, current.KV, current.Revision, false)
		}
	}
	start := time.Now()
	// kine recognizes a conditional deletion or update only if it reads the key on failure.
	resp, err := w.store.cluster.Requests.Kubernetes.OptimisticDelete(ctx, w.etcdKey, from.Rev, kubernetes.DeleteOptions{GetOnFailure: true})
	w.record("delete", resp.Succeeded, err, start)
	switch {
	case err != nil:
		return from, false, err
	case !resp.Succeeded:
		return w.conflict(ctx, resp.KV, resp.Revision, false)
	case !w.onlyCorrupt:
		_, err = w.store.values.decode(from.Data, resp.Revision, out)
	}
	return from, err == nil, err
}

// create checks a refusal by kine, which takes a deleted key to exist if that is compacted during the call.
func (w *write) create(ctx context.Context, plain []byte, ttl uint64) (kubernetes.PutResponse, error) {
	resp, err := w.put(ctx, "create", plain, 0, ttl)
	if err != nil || resp.Succeeded || !w.store.cluster.Dialect().Kine {
		return resp, err
	}
	if current, err := w.store.get(ctx, "get", w.etcdKey, 0); err != nil || current.KV != nil {
		return resp, err
	}
	return w.put(ctx, "create", plain, 0, ttl)
}

// put stores the value if the key is still at the expected revision, 0 meaning absent.
func (w *write) put(ctx context.Context, verb string, plain []byte, expected int64, ttl uint64) (kubernetes.PutResponse, error) {
	s := w.store
	stored, err := s.values.seal(ctx, w.etcdKey, plain)
	if err != nil {
		return kubernetes.PutResponse{}, err
	}
	for first := true; ; first = false {
		lease, err := s.leases.forTTL(ctx, ttl)
		if err != nil {
			return kubernetes.PutResponse{}, err
		}
		start := time.Now()
		options := kubernetes.PutOptions{GetOnFailure: w.retries || expected != 0, LeaseID: lease}
		resp, err := s.cluster.Requests.Kubernetes.OptimisticPut(ctx, w.etcdKey, stored, expected, options)
		w.record(verb, resp.Succeeded, err, start)
		// Only this error proves that nothing was written, and goes away with a new lease.
		if !first || !errors.Is(err, rpctypes.ErrLeaseNotFound) {
			return resp, err
		}
		s.leases.lost.Store(int64(lease))
	}
}

func (w *write) record(verb string, succeeded bool, err error, start time.Time) {
	if err == nil && !succeeded {
		err = metrics.ErrTransactionConflict
	}
	metrics.RecordEtcdRequest(verb, w.store.resource, err, start)
}

func (w *write) conflict(ctx context.Context, kv *mvccpb.KeyValue, revision int64, ignoreNotFound bool) (*storage.ObjState, bool, error) {
	if !w.retries {
		return nil, false, storage.NewResourceVersionConflictsError(w.etcdKey, revision)
	}
	state, err := w.stateOf(ctx, kv, revision, ignoreNotFound)
	return state, false, err
}

// stateOf describes what etcd had under the key at the revision. kv is nil if that was nothing.
func (w *write) stateOf(ctx context.Context, kv *mvccpb.KeyValue, revision int64, ignoreNotFound bool) (*storage.ObjState, error) {
	state := &storage.ObjState{Obj: emptyLike(w.like), Meta: &storage.ResponseMeta{}, Current: true, FromStorage: true}
	if kv == nil {
		if !ignoreNotFound {
			return nil, storage.NewKeyNotFoundError(w.etcdKey, revision)
		}
		return state, runtime.SetZeroValue(state.Obj)
	}
	state.Rev, state.Meta.ResourceVersion = kv.ModRevision, uint64(kv.ModRevision)

	var err error
	var corrupt bool
	if state.Data, state.Stale, err = w.store.values.open(ctx, w.etcdKey, kv.Value); err != nil {
		corrupt, err = value.IsDataCorruption(err), storage.NewInternalError(err)
	} else if _, err = w.store.values.decode(state.Data, state.Rev, state.Obj); err != nil {
		corrupt = true
	}
	switch {
	case w.onlyCorrupt && corrupt:
		state.Obj = nil
	case err != nil:
		return nil, err
	case w.onlyCorrupt:
		return nil, storage.NewInvalidObjError(w.etcdKey, "unsafe deletion is not allowed because the object is decodable from storage")
	}
	return state, nil
}

// emptyLike keeps an unstructured object's kind, which tells the decoder what version to convert to.
func emptyLike(obj runtime.Object) runtime.Object {
	if u, ok := obj.(runtime.Unstructured); ok {
		return u.NewEmptyInstance()
	}
	return reflect.New(reflect.TypeOf(obj).Elem()).Interface().(runtime.Object)
}
