package etcd3

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/feature"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/internal/pause"
)

const (
	versionTimeout = 5 * time.Second
	// recheck is how soon etcd is asked again about what changes only by an operator's hand.
	recheck = 10 * time.Minute
)

var (
	errVersionUnknown = errors.New("no member of etcd has told its version yet")
	errOldKine        = errors.New("the storage answers like an old kine: upgrade it to v0.16.5, or to v0.17.1 or later")
)

// statusFunc asks one member about itself, on a connection of its own.
type statusFunc func(ctx context.Context, endpoint string) (*clientv3.StatusResponse, error)

// versionCheck finds out whether the cluster's answers to progress requests can be trusted.
//
// Upstream keeps one such verdict for the whole process, which cannot tell "no" from "not yet
// known" or one cluster from another. It is fed too, because priority and fairness prices lists by it.
type versionCheck struct {
	verdict atomic.Pointer[error]
	oldKine atomic.Bool
	// settled closes at the first answer, or when every member has failed to give one.
	settled chan struct{}
}

func newVersionCheck() *versionCheck {
	v := &versionCheck{settled: make(chan struct{})}
	v.verdict.Store(&errVersionUnknown)
	return v
}

// distrust returns why progress requests are not to be used, or nil.
func (v *versionCheck) distrust() error {
	if v.oldKine.Load() {
		return errOldKine
	}
	return *v.verdict.Load()
}

// trusts reports whether a progress notification follows the events that it covers. Those that
// etcd sends of its own accord do in every release.
func (v *versionCheck) trusts(periodic bool) bool {
	return v.distrust() == nil || periodic && !v.oldKine.Load()
}

// checkConfirmation looks at the header with which a watch was confirmed. Every kine claims to be
// a recent etcd, but those whose progress can overtake events leave the revision out there.
// So does a later one when its database fails, which is why the next confirmation can clear it.
func (v *versionCheck) checkConfirmation(ctx context.Context, header *etcdserverpb.ResponseHeader) (oldKine bool) {
	oldKine = header.GetRevision() == 0
	if known := v.oldKine.Swap(oldKine); oldKine && !known {
		logDistrust(ctx, errOldKine)
	}
	return oldKine
}

func logDistrust(ctx context.Context, cause error) {
	klog.FromContext(ctx).Info("etcd's progress notifications cannot be trusted, so consistent reads go to etcd and watch-list is refused", "cause", cause)
}

// memberStatus is one member's answer, or why there was none.
type memberStatus struct {
	endpoint, version string
	err               error
}

func (v *versionCheck) run(ctx context.Context, endpoints []string, status statusFunc) {
	endpoints = slices.Compact(slices.Sorted(slices.Values(endpoints)))
	answers := make(chan memberStatus)
	var wg sync.WaitGroup
	defer wg.Wait()
	for _, endpoint := range endpoints {
		wg.Go(func() { pollStatus(ctx, endpoint, status, answers) })
	}
	members, settle := map[string]memberStatus{}, sync.OnceFunc(func() { close(v.settled) })
	var logged string
	for {
		var answer memberStatus
		select {
		case answer = <-answers:
		case <-ctx.Done():
			return
		}
		if answer.err == nil {
			feature.DefaultFeatureSupportChecker.CheckClient(context.WithoutCancel(ctx), answer, storage.RequestWatchProgress)
		} else if members[answer.endpoint].version != "" {
			continue // A member that is away has not changed its release.
		}
		members[answer.endpoint] = answer
		if answer.err != nil && len(members) < len(endpoints) {
			continue
		}
		verdict := judgeVersions(members)
		v.verdict.Store(&verdict)
		if verdict == nil {
			logged = ""
		} else if logged != verdict.Error() {
			logged = verdict.Error()
			logDistrust(ctx, verdict)
		}
		settle()
	}
}

func pollStatus(ctx context.Context, endpoint string, status statusFunc, answers chan<- memberStatus) {
	retry := pause.Backoff{Min: time.Second, Max: time.Minute}
	for {
		statusCtx, cancel := context.WithTimeout(ctx, versionTimeout)
		resp, err := status(statusCtx, endpoint)
		cancel()
		answer := memberStatus{endpoint: endpoint, err: err}
		if err == nil {
			answer.version = resp.Version
		}
		select {
		case answers <- answer:
		case <-ctx.Done():
			return
		}
		if !awaitRetry(ctx, &retry, err) {
			return
		}
	}
}

// awaitRetry pauses before a background call is made again, and reports whether ctx outlasted that.
func awaitRetry(ctx context.Context, retry *pause.Backoff, err error) bool {
	if err == nil || denied(err) {
		retry.Reset()
		return pause.For(ctx, recheck)
	}
	return retry.Wait(ctx)
}

// Endpoints and Status let upstream's checker have the answer without asking etcd again.
func (m memberStatus) Endpoints() []string { return []string{m.endpoint} }
func (m memberStatus) Status(context.Context, string) (*clientv3.StatusResponse, error) {
	return &clientv3.StatusResponse{Version: m.version}, nil
}

// judgeVersions trusts a cluster of which some member has answered, and none with an unsafe release.
func judgeVersions(members map[string]memberStatus) error {
	verdict := errVersionUnknown
	for _, endpoint := range slices.Sorted(maps.Keys(members)) {
		switch m := members[endpoint]; {
		case m.err == nil && !progressIsSafe(m.version):
			return fmt.Errorf("%s runs etcd %s: upgrade it to 3.5.13 or later", endpoint, m.version)
		case m.err == nil:
			verdict = nil
		case verdict == errVersionUnknown:
			verdict = fmt.Errorf("the Status call that tells etcd's version failed on %s: %w", endpoint, m.err)
		}
	}
	return verdict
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
