package testenv

import (
	"context"
	"crypto/aes"
	"crypto/sha256"
	"errors"
	"sync/atomic"
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage/value"
	aestransformer "k8s.io/apiserver/pkg/storage/value/encrypt/aes"

	"github.com/crowsnest/crowsnest/internal/expect"
)

// Encryption returns AES-GCM encryption at rest with keys derived from their names. As in an
// EncryptionConfiguration the first key writes, and values under the others are stale.
func Encryption(t testing.TB, keyNames ...string) value.Transformer {
	t.Helper()
	var keys []value.PrefixTransformer
	for _, name := range keyNames {
		key := sha256.Sum256([]byte(name))
		block, err := aes.NewCipher(key[:])
		expect.NoError(t, err)
		gcm, err := aestransformer.NewGCMTransformer(block)
		expect.NoError(t, err)
		keys = append(keys, value.PrefixTransformer{Prefix: []byte(EncryptionPrefix(name)), Transformer: gcm})
	}
	return value.NewPrefixTransformers(errors.New("no key fits the value"), keys...)
}

// EncryptionPrefix returns how values that Encryption wrote with a key begin.
func EncryptionPrefix(keyName string) string { return "k8s:enc:aesgcm:v1:" + keyName + ":" }

// Transformer counts the reads of another transformer, which can be replaced while stores use it.
type Transformer struct {
	Reads   atomic.Int64
	current atomic.Pointer[value.Transformer]
}

// NewTransformer returns a Transformer that starts with first.
func NewTransformer(first value.Transformer) *Transformer {
	t := &Transformer{}
	t.Replace(first)
	return t
}

// Current returns the transformer in use.
func (t *Transformer) Current() value.Transformer { return *t.current.Load() }

// Replace puts another transformer in use, and returns a function that brings the last one back.
func (t *Transformer) Replace(next value.Transformer) (undo func()) {
	last := t.current.Swap(&next)
	return func() { t.current.Store(last) }
}

// BeforeRead makes each read call a function first, and fail if that does.
func (t *Transformer) BeforeRead(f func(etcdKey string) error) (undo func()) {
	return t.Replace(readHook{t.Current(), f})
}

// TransformFromStorage implements value.Transformer.
func (t *Transformer) TransformFromStorage(ctx context.Context, data []byte, dataCtx value.Context) ([]byte, bool, error) {
	t.Reads.Add(1)
	return t.Current().TransformFromStorage(ctx, data, dataCtx)
}

// TransformToStorage implements value.Transformer.
func (t *Transformer) TransformToStorage(ctx context.Context, data []byte, dataCtx value.Context) ([]byte, error) {
	return t.Current().TransformToStorage(ctx, data, dataCtx)
}

type readHook struct {
	value.Transformer
	before func(etcdKey string) error
}

func (h readHook) TransformFromStorage(ctx context.Context, data []byte, dataCtx value.Context) ([]byte, bool, error) {
	if err := h.before(string(dataCtx.AuthenticatedData())); err != nil {
		return nil, false, err
	}
	return h.Transformer.TransformFromStorage(ctx, data, dataCtx)
}

// ErrWebhookDown is how a failing Codec fails.
var ErrWebhookDown = errors.New("the conversion webhook is down")

// Codec counts the decodes of another codec, and fails them on request.
type Codec struct {
	runtime.Codec
	Decodes atomic.Int64
	Failing atomic.Bool
	// Before, if set, is called before each decode, which fails if it does.
	Before func() error
}

// Decode implements runtime.Decoder.
func (c *Codec) Decode(data []byte, defaults *schema.GroupVersionKind, into runtime.Object) (runtime.Object, *schema.GroupVersionKind, error) {
	c.Decodes.Add(1)
	if c.Failing.Load() {
		return nil, nil, ErrWebhookDown
	}
	if c.Before != nil {
		if err := c.Before(); err != nil {
			return nil, nil, err
		}
	}
	return c.Codec.Decode(data, defaults, into)
}

// DefaultHostname is what Defaulting gives a Pod that has none.
const DefaultHostname = "default"

// Defaulting is a codec that has gained a default.
type Defaulting struct{ runtime.Codec }

// Decode implements runtime.Decoder.
func (d Defaulting) Decode(data []byte, defaults *schema.GroupVersionKind, into runtime.Object) (runtime.Object, *schema.GroupVersionKind, error) {
	obj, kind, err := d.Codec.Decode(data, defaults, into)
	if pod, ok := obj.(*example.Pod); ok && pod.Spec.Hostname == "" {
		pod.Spec.Hostname = DefaultHostname
	}
	return obj, kind, err
}
