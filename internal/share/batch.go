package share

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/internal/apilist"
	"github.com/crowsnest/crowsnest/internal/encoded"
	"github.com/crowsnest/crowsnest/internal/envelope"
	"github.com/crowsnest/crowsnest/internal/upstream"
)

// batchEncoder has objects encoded by the handler of a client's list. It sends that list down once
// more, below the filters, and storage answers it with just those objects.
type batchEncoder struct {
	list   *takenList
	choice upstream.Choice
	around envelope.Envelope
}

// batchObjects returns the objects of a batch that has reached a store.
type batchObjects func(*Resource) []runtime.Object

// batch is one such request.
type batch struct {
	objects batchObjects
	finish  func(apilist.Items) error
	// reached is the store that answers. Whatever else is listed with the batch's context, as a Table's
	// convertor may do, is no part of it.
	reached atomic.Pointer[Resource]
}

type batchKey struct{}

// FillBatch answers a GetList that is there only to have objects encoded, and reports whether it is one.
func (r *Resource) FillBatch(ctx context.Context, list runtime.Object) (bool, error) {
	b, ok := ctx.Value(batchKey{}).(*batch)
	if !ok || b.reached.Load() != nil {
		return false, nil
	}
	if !upstream.IsPlain(upstream.ListCalls) {
		return true, errors.New("the resource's registry was replaced in the middle of a list")
	}
	b.reached.Store(r)
	items, err := apilist.Of(list)
	if err == nil {
		err = items.Set(b.objects(r))
	}
	if err != nil {
		return true, err
	}
	return true, b.finish(items)
}

// encodeToKeep is an encoded.Encoder. The conversion of a list is free to sort it, and then bytes would be
// filed under the wrong object.
func (e batchEncoder) encodeToKeep(objects []runtime.Object, scratch *bytes.Buffer) ([][]byte, error) {
	return e.encodeInOrder(objects, scratch, func(item []byte, m objectID) bool { return bytes.Contains(item, []byte(m.version)) })
}

// objectID is what an object's item can be told by.
type objectID struct{ name, version string }

var errOutOfOrder = fmt.Errorf("%w: its items are not its objects in order", envelope.ErrShape)

// encodeInOrder returns errOutOfOrder unless each object has one item, in its place, that matches its ID.
func (e batchEncoder) encodeInOrder(objects []runtime.Object, body *bytes.Buffer, matches func(item []byte, m objectID) bool) ([][]byte, error) {
	ids := make([]objectID, len(objects))
	for i, obj := range objects {
		object, err := meta.Accessor(obj)
		if err != nil {
			return nil, err
		}
		ids[i] = objectID{object.GetName(), object.GetResourceVersion()}
	}
	items, err := e.encode(objects, body)
	if err == nil && !slices.EqualFunc(items, ids, matches) {
		return nil, errOutOfOrder
	}
	return items, err
}

// encode returns the items that the server makes of the objects, as parts of body.
func (e batchEncoder) encode(objects []runtime.Object, body *bytes.Buffer) ([][]byte, error) {
	return e.encodeWith(body, func(*Resource) []runtime.Object { return objects })
}

func (e batchEncoder) encodeWith(body *bytes.Buffer, objects batchObjects) ([][]byte, error) {
	redefined, err := e.serve(body, objects)
	if err != nil {
		return nil, err
	}
	items, err := e.around.Items(body.Bytes())
	// A new definition may give lists another kind, and the same columns other cells.
	if redefined && (errors.Is(err, envelope.ErrShape) || e.around.Traits().Table) {
		return nil, encoded.ErrNoEncoder
	}
	return items, err
}

// serve has a list written to body, and reports whether that went through another store.
func (e batchEncoder) serve(body *bytes.Buffer, objects batchObjects) (redefined bool, err error) {
	x, b := e.list.x, &batch{objects: objects, finish: e.list.Finish}
	response := &recorder{Buffer: body, header: http.Header{}}
	upstream.ServeUncounted(x.api, response, upstream.BatchRequest(context.WithValue(x.req.Context(), batchKey{}, b), x.req, e.choice))
	reached := b.reached.Load()
	if reached == nil {
		return false, fmt.Errorf("%w: status %d", encoded.ErrNoEncoder, response.status)
	}
	if redefined = reached != e.list.resource; redefined {
		e.list.ignoreMismatch.Store(true)
	}
	if response.status != http.StatusOK {
		return redefined, fmt.Errorf("the server could not encode a batch: status %d", response.status)
	}
	return redefined, nil
}

// recorder is a response in memory.
type recorder struct {
	*bytes.Buffer
	header http.Header
	status int
}

func (r *recorder) Header() http.Header    { return r.header }
func (r *recorder) WriteHeader(status int) { r.status = status }
