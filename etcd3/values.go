package etcd3

import (
	"context"
	"fmt"
	"reflect"

	"k8s.io/apimachinery/pkg/conversion"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/features"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/etcd3/metrics"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/value"
	"k8s.io/apiserver/pkg/storage/value/compression"
	"k8s.io/apiserver/pkg/storage/value/encrypt/identity"
	utilfeature "k8s.io/apiserver/pkg/util/feature"

	"github.com/crowsnest/crowsnest/internal/pause"
)

var versioner storage.Versioner = storage.APIObjectVersioner{}

// values converts between objects and what etcd holds:
//
//	object --encode--> plain bytes --seal (compress, encrypt)--> stored value
//
// and back through open and decode. Encryption is bound to the full etcd key.
type values struct {
	resource    schema.GroupResource
	codec       runtime.Codec
	transformer value.Transformer
	// reportCorrupt marks unreadable values as such, which lets clients delete them.
	reportCorrupt bool
}

func newValues(config *storagebackend.ConfigForResource) values {
	transformer := config.Transformer
	if transformer == nil {
		transformer = identity.NewEncryptCheckTransformer()
	}
	return values{
		resource: config.GroupResource,
		codec:    config.Codec,
		// Even with no rule of our own, another replica may have written compressed values.
		transformer:   compression.WithCompression(transformer, config.CompressionRule, config.GroupResource),
		reportCorrupt: utilfeature.DefaultFeatureGate.Enabled(features.AllowUnsafeMalformedObjectDeletion),
	}
}

// encode clears the fields of obj that are not stored.
func (v values) encode(obj runtime.Object) ([]byte, error) {
	if err := versioner.PrepareObjectForStorage(obj); err != nil {
		return nil, fmt.Errorf("preparing the object for storage: %w", err)
	}
	return runtime.Encode(v.codec, obj)
}

func (v values) seal(ctx context.Context, etcdKey string, plain []byte) ([]byte, error) {
	stored, err := v.transformer.TransformToStorage(ctx, plain, value.DefaultContext(etcdKey))
	if err != nil {
		return nil, storage.NewInternalError(err)
	}
	return stored, nil
}

// open also reports whether the value is stale: sealed in a way that is no longer the preferred one.
func (v values) open(ctx context.Context, etcdKey string, stored []byte) (plain []byte, stale bool, err error) {
	plain, stale, err = v.transformer.TransformFromStorage(ctx, stored, value.DefaultContext(etcdKey))
	if err != nil && v.reportCorrupt && value.IsDataCorruption(err) {
		err = &corruptError{problem: "data from the storage is not transformable", cause: err}
	}
	return plain, stale, err
}

// decode returns the object, which is into unless the codec chose otherwise.
func (v values) decode(plain []byte, revision int64, into runtime.Object) (runtime.Object, error) {
	if err := checkPointer(into); err != nil {
		return nil, err
	}
	obj, _, err := v.codec.Decode(plain, nil, into)
	if err != nil {
		metrics.RecordDecodeError(v.resource)
		if v.reportCorrupt {
			err = &corruptError{problem: "object not decodable", revision: revision, cause: err}
		}
		return nil, err
	}
	// Some decoders fill into and return a different object.
	if obj != into {
		if err := versioner.UpdateObject(into, uint64(revision)); err != nil {
			return nil, err
		}
	}
	return obj, versioner.UpdateObject(obj, uint64(revision))
}

// load is open followed by decode.
func (v values) load(ctx context.Context, etcdKey string, stored []byte, revision int64, into runtime.Object) (runtime.Object, error) {
	plain, _, err := v.open(ctx, etcdKey, stored)
	if err != nil {
		return nil, storage.NewInternalError(fmt.Errorf("unable to transform key %q: %w", etcdKey, err))
	}
	return v.decode(plain, revision, into)
}

func checkPointer(out runtime.Object) error {
	if _, err := conversion.EnforcePtr(out); err != nil {
		return fmt.Errorf("unable to convert output object to pointer: %w", err)
	}
	return nil
}

// readInto has read fill a copy of out, so that a request need not outstay its client in a webhook.
func readInto(ctx context.Context, out runtime.Object, read func(out runtime.Object) error) error {
	if err := checkPointer(out); err != nil {
		return err
	}
	own := out.DeepCopyObject()
	filled, err := pause.Abandon(ctx, func() (runtime.Object, error) { return own, read(own) })
	if filled != nil {
		reflect.ValueOf(out).Elem().Set(reflect.ValueOf(filled).Elem())
	}
	return err
}
