package cacher

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/endpoints/request"

	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestOneResourcesScansDoNotLockOthersOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFallbacks(2)
		var stuck, other, third atomic.Int64
		var releases []func()
		admitted := func(ctx context.Context, own *atomic.Int64, patience time.Duration) bool {
			release, err := f.take(ctx, schema.GroupResource{}, own, patience)
			if err != nil && !apierrors.IsTooManyRequests(err) {
				t.Fatal(err)
			}
			releases = append(releases, release)
			return err == nil
		}
		ctx := t.Context()
		expect.Equal(t, "one resource", [...]bool{admitted(ctx, &stuck, 0), admitted(ctx, &stuck, 0), admitted(ctx, &stuck, 0)}, [...]bool{true, true, false})
		expect.Equal(t, "others", [...]bool{admitted(ctx, &other, 0), admitted(ctx, &other, 0), admitted(ctx, &third, 0)}, [...]bool{true, false, false})
		expect.Equal(t, "the loopback client", admitted(request.WithUser(ctx, &user.DefaultInfo{Name: user.APIServerUser}), &stuck, 0), true)
		time.AfterFunc(2*time.Second, releases[0])
		expect.Equal(t, "those who wait", [...]bool{admitted(ctx, &stuck, time.Second), admitted(ctx, &stuck, time.Minute)}, [...]bool{false, true})
	})
}
