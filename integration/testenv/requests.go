package testenv

import (
	"context"
	"errors"
	"path"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/internal/expect"
)

// Query is a list or watch request. The zero value is a consistent one for everything.
type Query struct {
	Namespace, Name string
	Labels, Fields  string // selectors
	RV              string
	Match           metav1.ResourceVersionMatch
	Limit           int64
	Continue        string
	Bookmarks       bool
	InitialEvents   *bool
}

// At returns the query for a list at exactly a revision.
func At(revision int64) Query {
	return Query{RV: RV(revision), Match: metav1.ResourceVersionMatchExact}
}

// From returns the query for a watch after a revision, or for a list not older than it.
func From(revision int64) Query { return Query{RV: RV(revision)} }

// WatchList returns the query as an informer sends it: with initial events and bookmarks.
func (q Query) WatchList() Query {
	q.InitialEvents, q.Bookmarks, q.Match = new(true), true, metav1.ResourceVersionMatchNotOlderThan
	return q
}

func (s *Store) translate(q Query) (key string, opts storage.ListOptions, err error) {
	label, labelErr := labels.Parse(q.Labels)
	field, fieldErr := fields.ParseSelector(q.Fields)
	return s.Key(path.Join(q.Namespace, q.Name)), storage.ListOptions{
		ResourceVersion:      q.RV,
		ResourceVersionMatch: q.Match,
		Recursive:            q.Name == "",
		SendInitialEvents:    q.InitialEvents,
		Predicate: storage.SelectionPredicate{
			Label: label, Field: field, GetAttrs: PodAttrs,
			Limit: q.Limit, Continue: q.Continue, AllowWatchBookmarks: q.Bookmarks,
		},
	}, errors.Join(labelErr, fieldErr)
}

// Key returns the store's key for an ID, a namespace, or, given "", the whole resource.
func (s *Store) Key(id string) string {
	if id == "" {
		return s.Resource.Prefix
	}
	return path.Join(s.Resource.Prefix, id)
}

// ListPods is GetList.
func (s *Store) ListPods(ctx context.Context, q Query) (*example.PodList, error) {
	key, opts, err := s.translate(q)
	if err != nil {
		return nil, err
	}
	list := &example.PodList{}
	return list, s.GetList(ctx, key, opts, list)
}

// GetPod is Get.
func (s *Store) GetPod(ctx context.Context, id, resourceVersion string) (*example.Pod, error) {
	pod := &example.Pod{}
	return pod, s.Get(ctx, s.Key(id), storage.GetOptions{ResourceVersion: resourceVersion}, pod)
}

// CreatePod is Create without a TTL. It leaves its argument alone.
func (s *Store) CreatePod(ctx context.Context, pod *example.Pod) (*example.Pod, error) {
	out := &example.Pod{}
	return out, s.Create(ctx, s.Key(ID(pod)), pod.DeepCopy(), out, 0)
}

// UpdatePod is GuaranteedUpdate of a Pod that must exist.
func (s *Store) UpdatePod(ctx context.Context, id string, change func(*example.Pod)) (*example.Pod, error) {
	out := &example.Pod{}
	return out, s.GuaranteedUpdate(ctx, s.Key(id), out, false, nil, storage.SimpleUpdate(func(obj runtime.Object) (runtime.Object, error) {
		change(obj.(*example.Pod))
		return obj, nil
	}), nil)
}

// DeletePod is an unconditional Delete.
func (s *Store) DeletePod(ctx context.Context, id string) (*example.Pod, error) {
	out := &example.Pod{}
	return out, s.Delete(ctx, s.Key(id), out, nil, storage.ValidateAllObjectFunc, nil, storage.DeleteOptions{})
}

// MustList is ListPods that fails the test on an error.
func (s *Store) MustList(t testing.TB, q Query) *example.PodList {
	t.Helper()
	list, err := s.ListPods(t.Context(), q)
	expect.NoError(t, err)
	return list
}

// MustCreate is CreatePod that fails the test on an error.
func (s *Store) MustCreate(t testing.TB, pod *example.Pod) *example.Pod {
	t.Helper()
	out, err := s.CreatePod(t.Context(), pod)
	expect.NoError(t, err)
	return out
}

// MustUpdate is UpdatePod that fails the test on an error.
func (s *Store) MustUpdate(t testing.TB, id string, change func(*example.Pod)) *example.Pod {
	t.Helper()
	out, err := s.UpdatePod(t.Context(), id, change)
	expect.NoError(t, err)
	return out
}

// MustDelete is DeletePod that fails the test on an error.
func (s *Store) MustDelete(t testing.TB, id string) *example.Pod {
	t.Helper()
	out, err := s.DeletePod(t.Context(), id)
	expect.NoError(t, err)
	return out
}

// ExpectStatus fails the test unless err is an API error with an HTTP code, and returns its status.
func ExpectStatus(t testing.TB, err error, code int32) metav1.Status {
	t.Helper()
	var status apierrors.APIStatus
	if !errors.As(err, &status) || status.Status().Code != code {
		t.Fatalf("got error %v (%T), want an API error with code %d", err, err, code)
	}
	return status.Status()
}
