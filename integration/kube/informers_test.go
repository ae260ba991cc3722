//go:build kube

package kube

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/program"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// A tenant is a Node, a Pod on it and a Secret that the Pod mounts, all of one name.
type tenant struct {
	name string
	// tokens are bound to each of the three. The server remembers one that it has seen, so each is used once.
	tokens map[string][]string
}

const tenants, strict = "tenants", "strict"

// guarded is a server with all that decides from its informers of Pods, Secrets and Nodes.
type guarded struct {
	*server
	t      *testing.T
	client kubernetes.Interface
}

// TestWhatRestsOnTheServersInformers holds both servers to the same.
func TestWhatRestsOnTheServersInformers(t *testing.T) {
	t.Parallel()
	for _, storage := range []storage{stock, crowsnest} {
		t.Run(string(storage), func(t *testing.T) {
			t.Parallel()
			s := newServer(t, storage, testenv.StartEtcd(t), "--authorization-mode=Node,RBAC", "--enable-admission-plugins=NodeRestriction")
			s.config.Users = map[string][]string{}
			for _, node := range []string{"lasting", "early", "late", "idle"} {
				s.config.Users["system:node:"+node] = []string{"system:nodes"}
			}
			g := &guarded{server: s.start(t), t: t}
			g.client = g.as(s.Token)
			g.prepare()
			g.expectLoopbackWatches()

			lasting, early := g.admit("lasting"), g.admit("early")
			g.await(lasting, early, nil)
			var backup testenv.Backup
			if !testenv.OnKine() { // It has no backups.
				backup = s.etcd.Backup()
			}
			g.evict(early)
			late := g.admit("late")
			g.await(lasting, late, early)

			s.etcd.Stop()
			for range 3 {
				expect.NoError(t, errors.Join(g.present(lasting), g.present(late), g.refusesPods()))
				time.Sleep(time.Second)
			}
			s.etcd.Start()
			g.await(lasting, late, early)

			if backup != "" {
				s.etcd.Restore(backup, testenv.RestoreOptions{BumpRevision: 10_000})
				program.Eventually(t, func() error {
					// What the restore has not touched holds all the way through.
					expect.NoError(t, g.present(lasting))
					return g.mayReadSecret(early, true)
				})
				g.await(lasting, early, late)
				g.expectRebuilt()
			}
			g.evict(lasting)
			program.Eventually(t, func() error { return g.absent(lasting) })
		})
	}
}

func (g *guarded) as(token string) kubernetes.Interface {
	config := g.RESTConfig()
	config.BearerToken, config.Timeout = token, 10*time.Second
	return kubernetes.NewForConfigOrDie(config)
}

func (g *guarded) kubelet(node string) kubernetes.Interface {
	return g.as(g.TokenOf("system:node:" + node))
}

// create takes the Create method of a typed client.
func create[T any](g *guarded, create func(context.Context, T, metav1.CreateOptions) (T, error), obj T) (created T) {
	g.t.Helper()
	program.Eventually(g.t, func() (err error) { // Admission may not know its namespace or account yet.
		created, err = create(g.t.Context(), obj, metav1.CreateOptions{})
		return err
	})
	return created
}

func named(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Name: name} }

func newPod(name string) *corev1.Pod {
	return &corev1.Pod{ObjectMeta: named(name), Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "main", Image: "main"}}}}
}

func (g *guarded) prepare() {
	core := g.client.CoreV1()
	for name, labels := range map[string]map[string]string{tenants: nil, strict: {"pod-security.kubernetes.io/enforce": "baseline"}} {
		create(g, core.Namespaces().Create, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: labels}})
		create(g, core.ServiceAccounts(name).Create, &corev1.ServiceAccount{ObjectMeta: named("default")})
		// Admission asks etcd about a namespace that has none.
		create(g, core.LimitRanges(name).Create, &corev1.LimitRange{ObjectMeta: named("any")})
	}
	none := corev1.ResourceList{corev1.ResourcePods: resource.MustParse("0")}
	quota := create(g, core.ResourceQuotas(strict).Create, &corev1.ResourceQuota{ObjectMeta: named("full"), Spec: corev1.ResourceQuotaSpec{Hard: none}})
	quota.Status = corev1.ResourceQuotaStatus{Hard: none, Used: none}
	_, err := core.ResourceQuotas(strict).UpdateStatus(g.t.Context(), quota, metav1.UpdateOptions{})
	expect.NoError(g.t, err)
}

func (g *guarded) admit(name string) *tenant {
	core, pod := g.client.CoreV1(), newPod(name)
	pod.Spec.NodeName = name
	pod.Spec.Volumes = []corev1.Volume{{Name: "secret", VolumeSource: corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{SecretName: name}}}}
	create(g, core.Nodes().Create, &corev1.Node{ObjectMeta: named(name)})
	create(g, core.Secrets(tenants).Create, &corev1.Secret{ObjectMeta: named(name)})
	create(g, core.Pods(tenants).Create, pod)
	t := &tenant{name: name, tokens: map[string][]string{}}
	for _, kind := range []string{"Pod", "Secret", "Node"} {
		for range 100 {
			request := &authenticationv1.TokenRequest{}
			request.Spec.BoundObjectRef = &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: kind, Name: name}
			issued, err := core.ServiceAccounts(tenants).CreateToken(g.t.Context(), "default", request, metav1.CreateOptions{})
			expect.NoError(g.t, err)
			t.tokens[kind] = append(t.tokens[kind], issued.Status.Token)
		}
	}
	return t
}

func (g *guarded) evict(t *tenant) {
	ctx, core, atOnce := g.t.Context(), g.client.CoreV1(), *metav1.NewDeleteOptions(0)
	expect.NoError(g.t, errors.Join(core.Pods(tenants).Delete(ctx, t.name, atOnce), core.Secrets(tenants).Delete(ctx, t.name, atOnce), core.Nodes().Delete(ctx, t.name, atOnce)))
}

// await waits until everything knows of two tenants, and not of the third, which may be nil.
func (g *guarded) await(first, second, gone *tenant) {
	g.t.Helper()
	// The first check uses up no token.
	program.Eventually(g.t, func() error { return errors.Join(g.warnsOf(first, second), g.refusesPods()) })
	program.Eventually(g.t, func() error { return errors.Join(g.present(first), g.present(second), g.absent(gone)) })
}

// present needs no etcd.
func (g *guarded) present(t *tenant) error {
	eviction := &policyv1.Eviction{ObjectMeta: metav1.ObjectMeta{Namespace: tenants, Name: t.name}}
	byAnotherNode := g.kubelet("idle").CoreV1().Pods(tenants).EvictV1(g.t.Context(), eviction)
	return errors.Join(g.tokensWork(t, true), g.mayReadSecret(t, true), refused(byAnotherNode, "can only evict pods with spec.nodeName set to itself"))
}

func (g *guarded) absent(t *tenant) error {
	if t == nil {
		return nil
	}
	return errors.Join(g.tokensWork(t, false), g.mayReadSecret(t, false))
}

func (g *guarded) tokensWork(t *tenant, want bool) (failures error) {
	for kind, tokens := range t.tokens {
		if len(tokens) == 0 {
			g.t.Fatalf("the tokens for the %s %s are used up", kind, t.name)
		}
		t.tokens[kind] = tokens[1:]
		_, err := g.as(tokens[0]).AuthenticationV1().SelfSubjectReviews().Create(g.t.Context(), &authenticationv1.SelfSubjectReview{}, metav1.CreateOptions{})
		if want && err != nil || !want && !apierrors.IsUnauthorized(err) {
			failures = errors.Join(failures, fmt.Errorf("a token that is bound to the %s %s gave the error %v", kind, t.name, err))
		}
	}
	return failures
}

// mayReadSecret asks the Node authorizer about the tenant's kubelet, and about another.
func (g *guarded) mayReadSecret(t *tenant, want bool) error {
	for node, want := range map[string]bool{t.name: want, "idle": false} {
		review := &authorizationv1.SelfSubjectAccessReview{}
		review.Spec.ResourceAttributes = &authorizationv1.ResourceAttributes{Verb: "get", Resource: "secrets", Namespace: tenants, Name: t.name}
		review, err := g.kubelet(node).AuthorizationV1().SelfSubjectAccessReviews().Create(g.t.Context(), review, metav1.CreateOptions{})
		if err != nil || review.Status.Allowed != want {
			return errors.Join(err, fmt.Errorf("the node %s may read the Secret %s: %t, want %t", node, t.name, !want, want))
		}
	}
	return nil
}

func refused(err error, cause string) error {
	if !apierrors.IsForbidden(err) || !strings.Contains(err.Error(), cause) {
		return fmt.Errorf("got the error %v, want a refusal with %q", err, cause)
	}
	return nil
}

// refusesPods tries PodSecurity and quota, and needs no etcd.
func (g *guarded) refusesPods() error {
	pods, dryRun, privileged := g.client.CoreV1().Pods(strict), metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}}, newPod("privileged")
	privileged.Spec.HostNetwork = true
	_, unsafe := pods.Create(g.t.Context(), privileged, dryRun)
	_, surplus := pods.Create(g.t.Context(), newPod("surplus"), dryRun)
	return errors.Join(refused(unsafe, "violates PodSecurity"), refused(surplus, "exceeded quota"))
}

// warnsOf has PodSecurity list the namespace's Pods, of which it names the first and counts the others.
func (g *guarded) warnsOf(first, second *tenant) error {
	result := g.client.CoreV1().RESTClient().Patch(types.MergePatchType).Resource("namespaces").Name(tenants).Param("dryRun", metav1.DryRunAll).
		Body([]byte(`{"metadata":{"labels":{"pod-security.kubernetes.io/enforce":"restricted"}}}`)).Do(g.t.Context())
	if got, want := fmt.Sprint(result.Warnings()), min(first.name, second.name)+" (and 1 other pod)"; !strings.Contains(got, want) {
		return errors.Join(result.Error(), fmt.Errorf("got the warnings %s, want %q", got, want))
	}
	return nil
}

// expectLoopbackWatches shows which informers the server has.
func (g *guarded) expectLoopbackWatches() {
	metrics := string(g.get(g.t, "/metrics"))
	for _, resource := range []string{"pods", "secrets", "nodes", "serviceaccounts"} {
		series := fmt.Sprintf(`apiserver_longrunning_requests{component="apiserver",group="",resource=%q,scope="cluster"`, resource)
		expect.Equal(g.t, "the server watches its own "+resource+" over HTTP", strings.Contains(metrics, series), g.storage == stock || resource == "serviceaccounts")
		version := regexp.MustCompile(`informer_store_resource_version\{.*name="kube-apiserver",resource="` + resource + `".*\} [1-9]`)
		expect.Equal(g.t, "the informer of "+resource+" shows its resource version", version.MatchString(metrics), true)
	}
}

func (g *guarded) expectRebuilt() {
	if g.storage != crowsnest {
		return
	}
	for _, r := range g.status(g.t).Resources {
		if r.Resource == "pods" && r.Rebuilds == 0 {
			g.t.Errorf("the restore has not rebuilt the cache: %+v", r)
		}
	}
}
