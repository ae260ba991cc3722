package cacher

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/endpoints/request"

	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestOneResourcesScansDoNotLockOthersOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFallbacks(2)
		var releases []func()
		admitted := func(ctx context.Context, of *cached, patience time.Duration) bool {
			release, ok := f.take(ctx, of, patience)
			releases = append(releases, release)
			return ok
		}
		ctx, stuck, other, third := t.Context(), new(cached), new(cached), new(cached)
		expect.Equal(t, "one resource", [...]bool{admitted(ctx, stuck, 0), admitted(ctx, stuck, 0), admitted(ctx, stuck, 0)}, [...]bool{true, true, false})
		expect.Equal(t, "others", [...]bool{admitted(ctx, other, 0), admitted(ctx, other, 0), admitted(ctx, third, 0)}, [...]bool{true, false, false})
		expect.Equal(t, "the loopback client", admitted(request.WithUser(ctx, &user.DefaultInfo{Name: user.APIServerUser}), stuck, 0), true)
		releases[3]()
		time.AfterFunc(2*time.Second, releases[0])
		expect.Equal(t, "those who wait", [...]bool{admitted(ctx, stuck, time.Second), admitted(ctx, stuck, time.Minute)}, [...]bool{false, true})
	})
}

// Each scan takes a second, apart from those of a resource that hang in all places and queue for more.
func TestScansThatWaitGetTheSpareInTurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, start := newFallbacks(2), time.Now()
		stuck, pods, secrets := new(cached), new(cached), new(cached)
		ctx, giveUp := context.WithCancel(t.Context())
		var hanging, scans sync.WaitGroup
		for range 4 {
			hanging.Go(func() {
				if release, ok := f.take(ctx, stuck, time.Hour); ok {
					<-ctx.Done()
					release()
				}
			})
		}
		for i, of := range []*cached{pods, pods, secrets, pods} {
			synctest.Wait()
			scans.Go(func() {
				release, ok := f.take(ctx, of, time.Minute)
				if !ok {
					t.Errorf("scan %d was refused", i)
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
	})
}

func TestScansThatBeganOnTheSpareDoNotTakeEveryPlace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, ctx := newFallbacks(1), t.Context()
		stuck, pods := new(cached), new(cached)
		releasePods, _ := f.take(ctx, pods, 0)
		_, ok := f.take(ctx, stuck, 0)
		expect.Equal(t, "the first scan that hangs", ok, true)
		time.AfterFunc(time.Second, releasePods)
		_, ok = f.take(ctx, stuck, time.Minute)
		expect.Equal(t, "the second", ok, false)
		_, ok = f.take(ctx, pods, 0)
		expect.Equal(t, "a scan of another resource", ok, true)
	})
}

func TestOneEndingCanAdmitTwoScans(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, ctx := newFallbacks(2), t.Context()
		pods, secrets := new(cached), new(cached)
		f.take(ctx, pods, 0)
		release, _ := f.take(ctx, secrets, 0)
		var scans sync.WaitGroup
		for i, of := range []*cached{pods, secrets} {
			scans.Go(func() {
				if _, ok := f.take(ctx, of, time.Minute); !ok {
					t.Errorf("scan %d was refused", i)
				}
			})
			synctest.Wait()
		}
		release()
		scans.Wait()
	})
}

func TestALimitOfZeroRefusesScansAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		_, ok := newFallbacks(0).take(t.Context(), new(cached), time.Minute)
		expect.Equal(t, "admitted", ok, false)
		expect.Equal(t, "the wait", time.Since(start), 0)
	})
}
