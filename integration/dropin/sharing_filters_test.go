package dropin

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	auditinternal "k8s.io/apiserver/pkg/apis/audit"
	"k8s.io/apiserver/pkg/audit"
	"k8s.io/apiserver/pkg/authorization/authorizer"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// auditLog records the completed requests of named users, with the bodies that "auditor" gets.
type auditLog struct {
	mu    sync.Mutex // guards lines
	lines []string
}

func (*auditLog) EvaluatePolicyRule(a authorizer.Attributes) audit.RequestAuditConfig {
	if u := a.GetUser(); u != nil && u.GetName() == "auditor" {
		return audit.RequestAuditConfig{Level: auditinternal.LevelRequestResponse}
	}
	return audit.RequestAuditConfig{Level: auditinternal.LevelMetadata}
}

func (l *auditLog) ProcessEvents(events ...*auditinternal.Event) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, e := range events {
		if e.Stage == auditinternal.StagePanic {
			l.lines = append(l.lines, e.User.Username+" panic")
		}
		if e.Stage == auditinternal.StageResponseComplete && e.User.Username != "" {
			pods := 0
			if e.ResponseObject != nil {
				pods = strings.Count(string(e.ResponseObject.Raw), `"name":"pod-`)
			}
			l.lines = append(l.lines, fmt.Sprintf("%s %s %d, %d pods", e.User.Username, e.Verb, e.ResponseStatus.Code, pods))
		}
	}
	return true
}

func (*auditLog) Run(<-chan struct{}) error { return nil }
func (*auditLog) Shutdown()                 {}
func (*auditLog) String() string            { return "test" }

func (l *auditLog) expectNoPanic(t *testing.T) {
	t.Helper()
	l.mu.Lock()
	defer l.mu.Unlock()
	expect.Equal(t, "a panic was audited", strings.Contains(strings.Join(l.lines, "\n"), "panic"), false)
}

// await waits until the log has these lines, in any order.
func (l *auditLog) await(t *testing.T, want ...string) {
	t.Helper()
	testenv.Eventually(t, func() error {
		l.mu.Lock()
		defer l.mu.Unlock()
		if slices.Sort(l.lines); !slices.Equal(l.lines, want) {
			return fmt.Errorf("audited %q, want %q", l.lines, want)
		}
		return nil
	})
}

// withoutProtobuf leaves a server the other formats.
type withoutProtobuf struct{ runtime.NegotiatedSerializer }

func (s withoutProtobuf) SupportedMediaTypes() []runtime.SerializerInfo {
	return slices.DeleteFunc(slices.Clone(s.NegotiatedSerializer.SupportedMediaTypes()), func(info runtime.SerializerInfo) bool {
		return info.MediaType == runtime.ContentTypeProtobuf
	})
}

func TestNoFormatIsAuditedAsAFailure(t *testing.T) {
	if delegated(t) {
		return
	}
	etcd, log := testenv.StartEtcd(t), &auditLog{}
	seedPods(etcd, testenv.ManyPods("a", 10, 0))
	change := func(s *podSetup) { s.serializer = withoutProtobuf{serializer.NewCodecFactory(s.scheme)} }
	theirs := startPods(t, stock, etcd.Transport(), change).filled(t)
	s := startPods(t, crowsnest, etcd.Transport(), withUsers, change, func(s *podSetup) {
		s.config.AuditBackend, s.config.AuditPolicyRuleEvaluator = log, log
	}).filled(t)

	// This is what the garbage collector asks for.
	r := request{path: allPods + "?user=owner", accept: runtime.ContentTypeProtobuf + asMetadataList + ",application/json" + asMetadataList}
	expectSame(t, r, s.must(t, r), theirs.must(t, r))
	s.expectNoneRepeated(t)
	// Here the second clause chooses the conversion, and the first only the encoding.
	r.accept += "beta1"
	expectSame(t, r, s.must(t, r), theirs.must(t, r))
	expect.Equal(t, "errors", testenv.Logged("shared bytes"), nil)

	// No event can be encoded as a list.
	s.expectBrokenOff(t, request{path: allPods + "?watch=true&user=owner", accept: "application/json" + asMetadataList})
	log.await(t, "owner list 200, 0 pods", "owner list 200, 0 pods", "owner watch 200, 0 pods")
}

func TestAClientThatLeavesIsNotAuditedAsAPanic(t *testing.T) {
	t.Parallel()
	etcd, log := testenv.StartEtcd(t), &auditLog{}
	seedPods(etcd, noisyPods(50, 400_000))
	s := startPods(t, crowsnest, etcd.Transport(), withUsers, func(s *podSetup) {
		s.config.AuditBackend, s.config.AuditPolicyRuleEvaluator = log, log
	})
	s.await(t, "/readyz")
	for _, path := range []string{allPods + "?", allPods + watchList + "&"} {
		ctx, leave := context.WithCancel(t.Context())
		_, body, err := s.send(ctx, get(path+"user=owner"))
		if err == nil {
			_, err = body.Read(make([]byte, 1))
		}
		leave()
		expect.NoError(t, err)
	}
	var lines []string
	testenv.Eventually(t, func() error {
		log.mu.Lock()
		defer log.mu.Unlock()
		if lines = slices.Clone(log.lines); len(lines) < 2 {
			return fmt.Errorf("audited only %q", lines)
		}
		return nil
	})
	expect.Equal(t, "a panic was audited", slices.Contains(lines, "owner panic"), false)
}

func TestSharedReadsPassTheServersFilters(t *testing.T) {
	if delegated(t) {
		return
	}
	const count = 200
	etcd, log := testenv.StartEtcd(t), &auditLog{}
	seedPods(etcd, testenv.ManyPods("a", count, 4_000)) // one batch, wherever the runs end
	s := startPods(t, crowsnest, etcd.Transport(), withUsers, func(s *podSetup) {
		s.config.AuditBackend, s.config.AuditPolicyRuleEvaluator = log, log
		s.config.Authorization.Authorizer = authorizer.AuthorizerFunc(func(ctx context.Context, _ authorizer.Attributes) (authorizer.Decision, string, error) {
			if isGuest(ctx) {
				return authorizer.DecisionDeny, "guests may not", nil
			}
			return authorizer.DecisionAllow, "", nil
		})
	})
	s.await(t, "/readyz")

	for _, path := range []string{allPods + "?", allPods + watchList + "&", "/debug/crowsnest?"} {
		for _, who := range []string{"owner", "auditor", "guest", "stranger"} {
			a, err := s.read(t.Context(), zipped(path+"user="+who))
			expect.NoError(t, err)
			want := map[string]int{"owner": http.StatusOK, "auditor": http.StatusOK, "guest": http.StatusForbidden, "stranger": http.StatusUnauthorized}
			expect.Equal(t, who+" at "+path, a.Head.Code, want[who])
		}
	}
	log.await(t,
		"auditor get 200, 0 pods", "auditor list 200, 200 pods", "auditor watch 200, 0 pods",
		"guest get 403, 0 pods", "guest list 403, 0 pods", "guest watch 403, 0 pods",
		"owner get 200, 0 pods", "owner list 200, 0 pods", "owner watch 200, 0 pods",
	)

	scraped := s.scrape(t)
	for pattern, want := range map[string]float64{
		`apiserver_request_total{.*resource="pods".*verb="LIST"`:                      2,
		`apiserver_request_sli_duration_seconds_count{.*resource="pods".*verb="LIST"`: 2,
		`apiserver_watch_events_total{.*resource="pods"`:                              2 * (count + 1),
		`apiserver_init_events_total{.*resource="pods"`:                               2 * count,
		`crowsnest_shared_reads_total{.*outcome="shared"`:                             3,
		`crowsnest_shared_reads_total{.*outcome="audit"`:                              1,
		`crowsnest_shared_objects_total{action="sent"`:                                3 * count,
		`crowsnest_shared_objects_total{action="encoded"`:                             2 * count,
		`crowsnest_shared_objects_total{action="checked"`:                             1,
	} {
		expect.Equal(t, pattern, scraped.sum(pattern), want)
	}
	testenv.Eventually(t, func() error {
		if got, want := s.scrape(t).sum(`crowsnest_memory_bytes{.*kind="shared"`), float64(s.cache.Status().Memory.Shared); got != want || got == 0 {
			return fmt.Errorf("the gauge has %v shared bytes, and the status %v", got, want)
		}
		return nil
	})
}
