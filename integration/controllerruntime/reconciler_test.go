package controllerruntime

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	apiextensionsv1 "k8s.io/apiextensions-api/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crowsnest/crowsnest/cacher/informer"
	fleet "github.com/crowsnest/crowsnest/example/api/v1alpha1"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

const ownerIndex = "owner"

func ownerOf(obj client.Object) []string {
	if owner := metav1.GetControllerOf(obj); owner != nil {
		return []string{owner.Name}
	}
	return nil
}

// roster keeps the names of a Harbor's Ships in an annotation.
type roster struct{ client.Client }

func (r roster) Reconcile(ctx context.Context, harbor *fleet.Harbor) (reconcile.Result, error) {
	var ships fleet.ShipList
	if err := r.List(ctx, &ships, client.MatchingFields{ownerIndex: harbor.Name}); err != nil {
		return reconcile.Result{}, err
	}
	var names []string
	for _, ship := range ships.Items {
		names = append(names, ship.Name)
	}
	slices.Sort(names)
	metav1.SetMetaDataAnnotation(&harbor.ObjectMeta, "ships", strings.Join(names, " "))
	return reconcile.Result{}, r.Update(ctx, harbor)
}

func TestAReconcilerWithAnOwnerIndex(t *testing.T) {
	testenv.CaptureLogs()
	log.SetLogger(klog.Background())
	ctx, scheme, mapper := t.Context(), runtime.NewScheme(), meta.NewDefaultRESTMapper(nil)
	expect.NoError(t, errors.Join(fleet.AddToScheme(scheme), apiextensionsv1.AddToScheme(scheme)))
	mapper.Add(fleet.GroupVersion.WithKind("Ship"), meta.RESTScopeNamespace)
	mapper.Add(fleet.GroupVersion.WithKind("Harbor"), meta.RESTScopeRoot)
	mapper.Add(apiextensionsv1.SchemeGroupVersion.WithKind("CustomResourceDefinition"), meta.RESTScopeRoot)
	loopback, caches := startServer(t)
	direct, err := client.New(loopback, client.Options{Scheme: scheme, Mapper: mapper})
	expect.NoError(t, err)
	create := func(obj client.Object) { testenv.Eventually(t, func() error { return direct.Create(ctx, obj) }) }
	create(definition("Ship", apiextensionsv1.NamespaceScoped))
	create(definition("Harbor", apiextensionsv1.ClusterScoped))

	// These are the lines of docs/informers.md.
	newInformer, err := informer.Constructor(
		informer.Config{Cacher: caches, Resource: fleet.Harbors, Object: &fleet.Harbor{}},
		informer.Config{Cacher: caches, Resource: fleet.Ships, Object: &fleet.Ship{}},
	)
	expect.NoError(t, err)
	mgr, err := manager.New(loopback, manager.Options{
		Scheme: scheme, Cache: cache.Options{NewInformer: newInformer},
		Metrics: metrics.Options{BindAddress: "0"}, MapperProvider: func(*rest.Config, *http.Client) (meta.RESTMapper, error) { return mapper, nil },
	})
	expect.NoError(t, err)
	expect.NoError(t, mgr.GetFieldIndexer().IndexField(ctx, &fleet.Ship{}, ownerIndex, ownerOf))
	expect.NoError(t, builder.ControllerManagedBy(mgr).For(&fleet.Harbor{}).Owns(&fleet.Ship{}).Complete(reconcile.AsReconciler(mgr.GetClient(), roster{mgr.GetClient()})))
	runUntilCleanup(t, mgr.Start)

	bergen, oslo := &fleet.Harbor{ObjectMeta: metav1.ObjectMeta{Name: "bergen"}}, &fleet.Harbor{ObjectMeta: metav1.ObjectMeta{Name: "oslo"}}
	create(bergen)
	create(oslo)
	await := func(harbor *fleet.Harbor, want string) {
		t.Helper()
		testenv.Eventually(t, func() error {
			got := &fleet.Harbor{}
			if err := direct.Get(ctx, client.ObjectKeyFromObject(harbor), got); err != nil || got.Annotations["ships"] != want {
				return errors.Join(err, fmt.Errorf("%s has the ships %q, want %q", harbor.Name, got.Annotations["ships"], want))
			}
			return nil
		})
	}
	ships := map[string]*fleet.Ship{}
	for _, name := range []string{"petrel", "tern"} {
		ships[name] = &fleet.Ship{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: name}}
		expect.NoError(t, controllerutil.SetControllerReference(bergen, ships[name], scheme))
		create(ships[name])
	}
	await(bergen, "petrel tern")

	// The old owner is found through the old object.
	ships["tern"].OwnerReferences = nil
	expect.NoError(t, errors.Join(controllerutil.SetControllerReference(oslo, ships["tern"], scheme), direct.Update(ctx, ships["tern"])))
	await(bergen, "petrel")
	await(oslo, "tern")
	expect.NoError(t, direct.Delete(ctx, ships["petrel"]))
	await(bergen, "")

	// A type that was not chosen has client-go's informer.
	expect.NoError(t, mgr.GetClient().List(ctx, &apiextensionsv1.CustomResourceDefinitionList{}))
	open := regexp.MustCompile(`apiserver_longrunning_requests.*,resource="(\w+)".*"WATCH".* (\d+)`)
	testenv.Eventually(t, func() error {
		body, err := discovery.NewDiscoveryClientForConfigOrDie(loopback).RESTClient().Get().AbsPath("/metrics").DoRaw(ctx)
		var watches []string
		for _, series := range open.FindAllStringSubmatch(string(body), -1) {
			watches = append(watches, series[2]+" of "+series[1])
		}
		// The other one is the server's own.
		if want := []string{"2 of customresourcedefinitions"}; !slices.Equal(watches, want) {
			return errors.Join(err, fmt.Errorf("the watches over HTTP are %q, want %q", watches, want))
		}
		return nil
	})
}
