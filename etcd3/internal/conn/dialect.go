package conn

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/apiserver/pkg/features"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/feature"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/internal/pause"
)

const (
	versionTimeout = 5 * time.Second
	// recheckInterval is how soon etcd is asked again about what changes only by an operator's hand.
	recheckInterval = 10 * time.Minute
)

var (
	errVersionUnknown = errors.New("no member of etcd has told its version yet")
	errOldKine        = errors.New("the storage answers like an old kine: upgrade it to v0.16.5, or to v0.17.1 or later")
)

// statusFunc asks one member about itself, on a connection of its own.
type statusFunc func(ctx context.Context, endpoint string) (*clientv3.StatusResponse, error)

// Dialect is what is known of the server that speaks etcd's API.
//
// Upstream keeps one verdict on progress for the whole process, which cannot tell "no" from "not yet
// known" or one cluster from another. It is fed too, because priority and fairness prices lists by it.
type Dialect struct {
	// Kine is set once the answer to a read or a write has lacked a cluster ID.
	Kine bool
	// confirmation is what the last confirmed watch showed. Every kine claims to be a recent etcd, but
	// those whose progress can overtake events leave the revision out there. So does a later one when
	// its database fails, which is why the next confirmation can clear it.
	confirmation confirmation
	// unsafeVersion is why the members' releases do not allow progress requests, or nil.
	unsafeVersion error
	// noRangeStreamUntil is when to try RangeStream again after it was refused.
	noRangeStreamUntil time.Time
}

type confirmation int

const (
	unconfirmed confirmation = iota
	withRevision
	withoutRevision
)

func (d Dialect) confirmedRecent() bool { return d.confirmation == withRevision }

// WhyNoProgress returns why progress requests are not to be used, or nil.
func (d Dialect) WhyNoProgress() error {
	if d.confirmation == withoutRevision {
		return errOldKine
	}
	return d.unsafeVersion
}

// trusts reports whether a progress notification follows the events that it covers. Those that
// etcd sends of its own accord do in every release.
func (d Dialect) trusts(periodic bool) bool {
	return d.confirmation != withoutRevision && (periodic || d.unsafeVersion == nil)
}

// CanStream reports whether to read ranges with RangeStream.
func (d Dialect) CanStream() bool {
	return utilfeature.DefaultFeatureGate.Enabled(features.EtcdRangeStream) && !time.Now().Before(d.noRangeStreamUntil)
}

// dialectState is a cluster's Dialect, as it is found out.
type dialectState struct {
	// versionKnown closes at the first member's answer, or when every member has failed to give one.
	versionKnown chan struct{}

	mu      sync.Mutex // guards dialect
	dialect Dialect
}

func newDialectState() *dialectState {
	return &dialectState{versionKnown: make(chan struct{}), dialect: Dialect{unsafeVersion: errVersionUnknown}}
}

func (s *dialectState) get() Dialect { return s.update(func(*Dialect) {}) }

// update returns the dialect as it was before.
func (s *dialectState) update(change func(*Dialect)) Dialect {
	s.mu.Lock()
	defer s.mu.Unlock()
	before := s.dialect
	change(&s.dialect)
	return before
}

// recognizeKine is a grpc.UnaryClientInterceptor, as the client that stores write with drops the header.
func (s *dialectState) recognizeKine(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, call grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	err := call(ctx, method, request, reply, conn, opts...)
	var header *etcdserverpb.ResponseHeader
	switch reply := reply.(type) {
	case *etcdserverpb.RangeResponse:
		header = reply.Header
	case *etcdserverpb.TxnResponse:
		header = reply.Header
	}
	if header != nil && header.ClusterId == 0 {
		s.update(func(d *Dialect) { d.Kine = true })
	}
	return err
}

// noteConfirmation looks at the header with which a watch was confirmed.
func (s *dialectState) noteConfirmation(ctx context.Context, header *etcdserverpb.ResponseHeader) confirmation {
	seen := withRevision
	if header.GetRevision() == 0 {
		seen = withoutRevision
	}
	if before := s.update(func(d *Dialect) { d.confirmation = seen }); seen == withoutRevision && before.confirmation != seen {
		logNoProgress(ctx, errOldKine)
	}
	return seen
}

func logNoProgress(ctx context.Context, cause error) {
	klog.FromContext(ctx).Info("etcd's progress notifications cannot be trusted, so consistent reads go to etcd and informers list and then watch", "cause", cause)
}

// memberStatus is one member's answer, or why there was none.
type memberStatus struct {
	endpoint, version string
	err               error
}

func (s *dialectState) checkVersions(ctx context.Context, endpoints []string, status statusFunc) {
	endpoints = slices.Compact(slices.Sorted(slices.Values(endpoints)))
	answers := make(chan memberStatus)
	var wg sync.WaitGroup
	defer wg.Wait()
	for _, endpoint := range endpoints {
		wg.Go(func() { pollStatus(ctx, endpoint, status, answers) })
	}
	members, announce := map[string]memberStatus{}, sync.OnceFunc(func() { close(s.versionKnown) })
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
		s.update(func(d *Dialect) { d.unsafeVersion = verdict })
		if verdict == nil {
			logged = ""
		} else if logged != verdict.Error() {
			logged = verdict.Error()
			logNoProgress(ctx, verdict)
		}
		announce()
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
		return pause.For(ctx, recheckInterval)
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
