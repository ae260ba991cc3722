package cacher

import (
	"context"
	"fmt"
	"reflect"

	"k8s.io/apimachinery/pkg/conversion"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/cacher/internal/route"
	"github.com/crowsnest/crowsnest/cacher/internal/session"
)

// Get implements storage.Interface.
func (s *cached) Get(ctx context.Context, key string, opts storage.GetOptions, out runtime.Object) (err error) {
	if key, err = storage.PrepareKey(s.resourcePrefix, key, false); err != nil {
		return err
	}
	r, err := route.AtLeast(route.Get, opts.ResourceVersion)
	if err != nil {
		return err
	}
	fromCache := func(ctx context.Context, session *session.Session) error {
		snapshot, err := session.Snapshot(ctx, r)
		if err != nil {
			return err
		}
		switch entry := snapshot.Get(key); {
		case entry == nil && opts.IgnoreNotFound:
			return runtime.SetZeroValue(out)
		case entry == nil:
			return storage.NewKeyNotFoundError(key, snapshot.Revision())
		case !entry.Readable():
			// One key costs the store little, and gives the error that stock would.
			return route.MissUnreadable
		default:
			return assign(out, entry.Object())
		}
	}
	return s.answer(ctx, key, r, fromCache, func(ctx context.Context, _ *session.Session) error { return s.Source.Get(ctx, key, opts, out) })
}

func assign(out, obj runtime.Object) error {
	target, err := conversion.EnforcePtr(out)
	if err != nil {
		return err
	}
	if reflect.TypeOf(out) != reflect.TypeOf(obj) {
		return fmt.Errorf("cannot read a %T into a %T", obj, out)
	}
	target.Set(reflect.ValueOf(obj).Elem())
	return nil
}
