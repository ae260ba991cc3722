// This file joins upstream's server in the scratch copy.
//
// Several tests take the update of a definition to be in force when it returns, although the server's handler learns
// of it from an informer (https://github.com/kubernetes/kubernetes/issues/137951). On stock, their next get tends to
// hide that race by waiting for a progress notice. Here the update waits for the handler. The cache of definitions
// is then current too, so it falls to the other suites to catch a stale read after a write.

package apiserver

import (
	"context"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apiserver/pkg/storage"
)

// handled is the newest revision of a definition that a handler has taken in. A process has one etcd.
var handled atomic.Uint64

func revisionOf(definition runtime.Object) uint64 {
	revision, err := storage.APIObjectVersioner{}.ObjectResourceVersion(definition)
	utilruntime.Must(err)
	return revision
}

func noteHandled(definition runtime.Object) {
	revision := revisionOf(definition)
	for old := handled.Load(); old < revision && !handled.CompareAndSwap(old, revision); {
		old = handled.Load()
	}
}

// awaitHandled panics if the informer never delivers the update, which fails the request.
func awaitHandled(definition runtime.Object, _ *metav1.UpdateOptions) {
	utilruntime.Must(wait.PollUntilContextTimeout(context.Background(), time.Millisecond, wait.ForeverTestTimeout, true, func(context.Context) (bool, error) {
		return handled.Load() >= revisionOf(definition), nil
	}))
}
