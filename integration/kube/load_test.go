//go:build kube

package kube

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/tools/cache"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/program"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// load is some writers and an informer, on one resource. Each writer keeps a sliding window of
// objects, so it knows exactly what a consistent list must hold, whichever server answers.
type load struct {
	kind     schema.GroupVersionKind
	objects  dynamic.ResourceInterface
	informer cache.SharedInformer
	// rounds counts the slides of all windows, and seen the objects that were new to the informer.
	rounds, seen atomic.Int64
	stopWriters  []func()
}

const writers, window = 2, 5

func startLoad(t *testing.T, client dynamic.Interface, kind schema.GroupVersionKind) *load {
	resource, _ := meta.UnsafeGuessKindToResource(kind)
	l := &load{kind: kind, objects: client.Resource(resource).Namespace(metav1.NamespaceDefault)}
	l.informer = cache.NewSharedInformer(&cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			return l.objects.List(ctx, options)
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			return l.objects.Watch(ctx, options)
		},
	}, &unstructured.Unstructured{}, 0)
	_, err := l.informer.AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: func(any) { l.seen.Add(1) }})
	expect.NoError(t, err)
	var running sync.WaitGroup
	running.Go(func() { l.informer.RunWithContext(t.Context()) })
	t.Cleanup(running.Wait)

	for writer := range writers {
		round := 0
		l.stopWriters = append(l.stopWriters, testenv.Repeat(t, 50*time.Millisecond, func(ctx context.Context) error {
			defer l.rounds.Add(1)
			round++
			return l.slide(ctx, fmt.Sprint("writer", writer), round)
		}))
	}
	return l
}

// slide creates the object of a round, deletes the one that leaves the window, and lists the rest.
func (l *load) slide(ctx context.Context, writer string, round int) error {
	name := func(round int) string { return fmt.Sprintf("%s-%06d", writer, round) }
	object := &unstructured.Unstructured{}
	object.SetGroupVersionKind(l.kind)
	object.SetName(name(round))
	object.SetLabels(map[string]string{"writer": writer})
	err := persist(ctx, apierrors.IsAlreadyExists, func() error {
		_, err := l.objects.Create(ctx, object, metav1.CreateOptions{})
		return err
	})
	if err == nil && round > window {
		err = persist(ctx, apierrors.IsNotFound, func() error { return l.objects.Delete(ctx, name(round-window), metav1.DeleteOptions{}) })
	}
	var list *unstructured.UnstructuredList
	if err == nil {
		err = persist(ctx, func(error) bool { return false }, func() (err error) {
			list, err = l.objects.List(ctx, metav1.ListOptions{LabelSelector: "writer=" + writer})
			return err
		})
	}
	if err != nil {
		return fmt.Errorf("%s %s: %w", l.kind.Kind, name(round), err)
	}

	var got, want []string
	for _, item := range list.Items {
		got = append(got, item.GetName())
	}
	for r := max(1, round-window+1); r <= round; r++ {
		want = append(want, name(r))
	}
	if diff := cmp.Diff(want, got); diff != "" {
		return fmt.Errorf("the list of %s at %s (-want +got):\n%s", l.kind.Kind, list.GetResourceVersion(), diff)
	}
	return nil
}

// persist repeats a request that a stopping server has dropped or turned away. A repetition may
// find that the first attempt took effect, which done recognizes.
func persist(ctx context.Context, done func(error) bool, request func() error) error {
	repeated := false
	return wait.PollUntilContextTimeout(ctx, 50*time.Millisecond, program.Timeout, true, func(context.Context) (bool, error) {
		var answer apierrors.APIStatus
		switch err := request(); {
		case err == nil || repeated && done(err):
			return true, nil
		case errors.As(err, &answer) && !apierrors.IsTooManyRequests(err) && !apierrors.IsServiceUnavailable(err):
			return false, err
		}
		repeated = true
		return false, nil
	})
}

// awaitProgress waits until the writers, and the informer, have got well beyond where they are.
func (l *load) awaitProgress(t *testing.T) {
	t.Helper()
	const more = 60
	rounds, seen := l.rounds.Load()+more, l.seen.Load()+more
	program.Eventually(t, func() error {
		if t.Failed() {
			t.FailNow()
		}
		if l.rounds.Load() < rounds || l.seen.Load() < seen {
			return fmt.Errorf("%s: %d of %d rounds are done, and the informer has seen %d of %d objects", l.kind.Kind, l.rounds.Load(), rounds, l.seen.Load(), seen)
		}
		return nil
	})
}

// finish stops the writers, and waits until the informer holds what a list does.
func (l *load) finish(t *testing.T) {
	t.Helper()
	for _, stop := range l.stopWriters {
		stop()
	}
	list, err := l.objects.List(patience(t), metav1.ListOptions{})
	expect.NoError(t, err)
	expect.Equal(t, "objects at the end", len(list.Items), writers*window)
	program.Eventually(t, func() error {
		store := l.informer.GetStore()
		for _, want := range list.Items {
			if got, _, _ := store.Get(&want); !cmp.Equal(got, &want) {
				return fmt.Errorf("the informer holds %v, want %v", got, want)
			}
		}
		if keys := store.ListKeys(); len(keys) != len(list.Items) {
			return fmt.Errorf("the informer holds deleted objects among %v", keys)
		}
		return nil
	})
}
