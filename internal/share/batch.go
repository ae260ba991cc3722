package share

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/http"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/internal/apilist"
	"github.com/crowsnest/crowsnest/internal/envelope"
	"github.com/crowsnest/crowsnest/internal/upstream"
)

// batchEncoder has objects encoded by the handler of a client's list. It sends that list down once
// more, below the filters, and storage answers it with just those objects.
type batchEncoder struct {
	list   *takenList
	accept string
	// around is what read made of the client's own, empty list.
	read   func(empty []byte) (envelope.Envelope, error)
	around envelope.Envelope
}

// batch is one such request.
type batch struct {
	objects []runtime.Object
	finish  func(apilist.Items) error
	// These are set by the store that answers.
	filled   bool
	filledBy *Resource
}

type batchKey struct{}

// FillBatch answers a GetList that is there only to have objects encoded, and reports whether it is one.
func (r *Resource) FillBatch(ctx context.Context, list runtime.Object) (bool, error) {
	b, ok := ctx.Value(batchKey{}).(*batch)
	if !ok {
		return false, nil
	}
	if !upstream.IsPlain(upstream.ListCalls) {
		return true, errors.New("the resource's registry was replaced in the middle of a list")
	}
	items, err := apilist.Of(list)
	if err == nil {
		err = items.Set(b.objects)
	}
	if err != nil {
		return true, err
	}
	b.filled, b.filledBy = true, r
	return true, b.finish(items)
}

// encode is an encoded.Encoder.
func (e batchEncoder) encode(objects []runtime.Object, scratch *bytes.Buffer) ([][]byte, error) {
	versions := make([]string, len(objects))
	for i, obj := range objects {
		object, err := meta.Accessor(obj)
		if err != nil {
			return nil, err
		}
		versions[i] = object.GetResourceVersion()
	}
	redefined, err := e.serve(objects, scratch)
	around := e.around
	if err == nil && redefined {
		// The new definition may give lists another kind.
		var empty bytes.Buffer
		if _, err = e.serve(nil, &empty); err == nil {
			around, err = e.read(empty.Bytes())
		}
	}
	if err != nil {
		return nil, err
	}
	items, err := around.Items(scratch.Bytes())
	if err != nil {
		return nil, err
	}
	// The conversion of a list is free to sort it, and then bytes would be filed under the wrong object.
	for i := range min(len(items), len(versions)) {
		if !bytes.Contains(items[i], []byte(versions[i])) {
			return nil, fmt.Errorf("%w: its items do not keep their order", envelope.ErrShape)
		}
	}
	return items, nil
}

// serve has a list of the objects written to body, and reports whether that went through another store.
func (e batchEncoder) serve(objects []runtime.Object, body *bytes.Buffer) (redefined bool, err error) {
	b := &batch{objects: objects, finish: e.list.finish}
	response := &recorder{Buffer: body, header: http.Header{}}
	x := e.list.x
	x.api.ServeHTTP(response, upstream.BatchRequest(context.WithValue(x.req.Context(), batchKey{}, b), x.req, e.accept))
	if redefined = b.filled && b.filledBy != e.list.resource; redefined {
		e.list.redefined.Store(true)
	}
	if response.status != http.StatusOK || !b.filled {
		return redefined, fmt.Errorf("the server could not encode %d objects: status %d", len(objects), response.status)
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
