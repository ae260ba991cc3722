package etcd3

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/client/v3/kubernetes"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/feature"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/internal/pause"
)

const (
	versionTimeout = 5 * time.Second
	versionRetry   = time.Second
	versionRecheck = 10 * time.Minute
)

// versionCheck finds out whether the cluster's progress notifications can be trusted.
//
// Upstream keeps one such verdict for the whole process, which cannot tell "no" from "not yet
// known" or one cluster from another. It is fed too, because priority and fairness prices lists by it.
type versionCheck struct {
	client *kubernetes.Client
	safe   atomic.Bool

	// settled closes at the first answer, or when the first round ends without one.
	settled chan struct{}
	settle  func()

	mu      sync.Mutex // guards members
	members map[string]bool
}

func newVersionCheck(client *kubernetes.Client) *versionCheck {
	v := &versionCheck{client: client, settled: make(chan struct{}), members: map[string]bool{}}
	v.settle = sync.OnceFunc(func() { close(v.settled) })
	return v
}

func (v *versionCheck) run(ctx context.Context) {
	feature.DefaultFeatureSupportChecker.CheckClient(ctx, v.client, storage.RequestWatchProgress)
	var wg sync.WaitGroup
	for _, endpoint := range v.client.Endpoints() {
		wg.Go(func() {
			for pause.For(ctx, v.ask(ctx, endpoint)) {
			}
		})
	}
	wg.Wait()
}

// ask checks one member, and returns when to do so again.
func (v *versionCheck) ask(ctx context.Context, endpoint string) time.Duration {
	defer v.settle()
	statusCtx, cancel := context.WithTimeout(ctx, versionTimeout)
	defer cancel()
	status, err := v.client.Status(statusCtx, endpoint)
	if err != nil {
		klog.FromContext(ctx).V(2).Info("Could not read an etcd member's version", "endpoint", endpoint, "err", err)
		return versionRetry
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	trusted := v.allSafe()
	v.members[endpoint] = progressIsSafe(status.Version)
	v.safe.Store(v.allSafe())
	if trusted && !v.safe.Load() {
		klog.FromContext(ctx).Info("This etcd's progress notifications are unsafe, so consistent reads go to etcd and watch-list is refused; upgrade to 3.5.13 or later",
			"endpoint", endpoint, "version", status.Version)
	}
	return versionRecheck
}

func (v *versionCheck) allSafe() bool {
	for _, safe := range v.members {
		if !safe {
			return false
		}
	}
	return true
}

// progressIsSafe reports whether the release orders progress notifications after the events that they cover.
func progressIsSafe(release string) bool {
	v, err := version.ParseSemantic(release)
	switch {
	case err != nil:
		return false
	case v.Major() == 3 && v.Minor() == 4:
		return v.Patch() >= 31
	default:
		return v.AtLeast(version.MustParseSemantic("3.5.13"))
	}
}
