package cacher

import (
	"context"
	"sync"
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
		var releases []func()
		admitted := func(ctx context.Context, resource string, patience time.Duration) bool {
			release, err := f.take(ctx, schema.GroupResource{Resource: resource}, patience)
			if err != nil && !apierrors.IsTooManyRequests(err) {
				t.Fatal(err)
			}
			releases = append(releases, release)
			return err == nil
		}
		ctx := t.Context()
		expect.Equal(t, "one resource", [...]bool{admitted(ctx, "stuck", 0), admitted(ctx, "stuck", 0), admitted(ctx, "stuck", 0)}, [...]bool{true, true, false})
		expect.Equal(t, "others", [...]bool{admitted(ctx, "other", 0), admitted(ctx, "other", 0), admitted(ctx, "third", 0)}, [...]bool{true, false, false})
		expect.Equal(t, "the loopback client", admitted(request.WithUser(ctx, &user.DefaultInfo{Name: user.APIServerUser}), "stuck", 0), true)
		time.AfterFunc(2*time.Second, releases[0])
		expect.Equal(t, "those who wait", [...]bool{admitted(ctx, "stuck", time.Second), admitted(ctx, "stuck", time.Minute)}, [...]bool{false, true})
	})
}

// Each scan takes a second, apart from those of a resource that hang in all places and queue for more.
func TestScansThatWaitGetTheSpareInTurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, start := newFallbacks(2), time.Now()
		ctx, giveUp := context.WithCancel(t.Context())
		var hanging, scans sync.WaitGroup
		for range 4 {
			hanging.Go(func() {
				if release, err := f.take(ctx, schema.GroupResource{Resource: "stuck"}, time.Hour); err == nil {
					<-ctx.Done()
					release()
				}
			})
		}
		for i, resource := range []string{"pods", "pods", "secrets", "pods"} {
			synctest.Wait()
			scans.Go(func() {
				release, err := f.take(ctx, schema.GroupResource{Resource: resource}, time.Minute)
				if err != nil {
					t.Errorf("scan %d: %v", i, err)
					return
				}
				defer release()
				if waited, want := time.Since(start), time.Duration(i)*time.Second; waited != want {
					t.Errorf("scan %d waited %v, want %v", i, waited, want)
				}
				time.Sleep(time.Second)
			})
		}
		scans.Wait()
		giveUp()
		hanging.Wait()
		expect.Equal(t, "places, resources and waiters left", [...]int{f.taken, len(f.running), len(f.waiting)}, [3]int{})
		expect.Equal(t, "the spare's holder", f.spare, nil)
	})
}

func TestALimitOfZeroRefusesScansAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		_, err := newFallbacks(0).take(t.Context(), schema.GroupResource{Resource: "pods"}, time.Minute)
		expect.Equal(t, "a 429", apierrors.IsTooManyRequests(err), true)
		expect.Equal(t, "the wait", time.Since(start), 0)
	})
}
