package cachertest_test

import (
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/endpoints/request"

	"github.com/crowsnest/crowsnest/cacher/cachertest"
)

// This is the body of a test. newPodREST stands for a registry's constructor, and codec for its storage codec.
func Example() {
	t := runningTest
	caches := cachertest.New(t, codec)
	pods, err := newPodREST(caches)
	if err != nil {
		t.Fatal(err)
	}
	ctx := request.WithNamespace(t.Context(), "default")
	fromCache := &metav1.GetOptions{ResourceVersion: "0"}

	release := caches.Lag(t)
	if _, err := pods.Create(ctx, &example.Pod{ObjectMeta: metav1.ObjectMeta{Name: "web"}}, nil, &metav1.CreateOptions{}); err != nil {
		t.Fatal(err)
	}
	if _, err := pods.Get(ctx, "web", fromCache); !apierrors.IsNotFound(err) {
		t.Errorf("the lagging cache gave %v, want NotFound", err)
	}

	release()
	if _, err := pods.Get(ctx, "web", fromCache); err != nil {
		t.Errorf("the cache has caught up, but gave %v", err)
	}
}
