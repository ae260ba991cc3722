package dropin

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/component-base/compatibility"
	"k8s.io/sample-apiserver/pkg/apis/wardle/v1alpha1"
	"k8s.io/sample-apiserver/pkg/apis/wardle/v1beta1"
	sample "k8s.io/sample-apiserver/pkg/cmd/server"
	"k8s.io/sample-apiserver/pkg/generated/clientset/versioned"
	"k8s.io/sample-apiserver/pkg/generated/informers/externalversions"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// startSampleServer takes the steps of the sample's own command, and one more.
func startSampleServer(t *testing.T) (*server, *cacher.Cacher) {
	o := sample.NewWardleServerOptions(io.Discard, io.Discard)
	o.ComponentGlobalsRegistry = compatibility.NewComponentGlobalsRegistry()
	sample.NewCommandStartWardleServer(t.Context(), o, true) // registers its versions and feature gates
	withoutCluster(t, o.RecommendedOptions, testenv.StartEtcd(t).Endpoints()[0])
	expect.NoError(t, o.Complete())
	expect.NoError(t, o.Validate(nil))
	config, err := o.Config()
	expect.NoError(t, err)

	cache, err := cacher.Install(&config.GenericConfig.Config)
	expect.NoError(t, err)

	wardle, err := config.Complete().New()
	expect.NoError(t, err)
	wardle.GenericAPIServer.AddPostStartHookOrDie("start-sample-server-informers", func(ctx genericapiserver.PostStartHookContext) error {
		o.SharedInformerFactory.Start(ctx.Done())
		return nil
	})
	return run(t, wardle.GenericAPIServer), cache
}

func TestSampleAPIServer(t *testing.T) {
	t.Parallel()
	s, cache := startSampleServer(t)
	client, err := versioned.NewForConfigAndClient(s.config, s.client)
	expect.NoError(t, err)
	alpha, beta := client.WardleV1alpha1(), client.WardleV1beta1()

	informers := externalversions.NewSharedInformerFactory(client, 0)
	flunders := informers.Wardle().V1beta1().Flunders().Lister()
	ctx, cancel := context.WithCancel(t.Context())
	informers.Start(ctx.Done())
	defer informers.Shutdown()
	defer cancel()

	// The sample's admission plugin learns of this through an informer of its own.
	_, err = alpha.Fischers().Create(ctx, &v1alpha1.Fischer{ObjectMeta: metav1.ObjectMeta{Name: "warden"}, DisallowedFlunders: []string{"banned"}}, metav1.CreateOptions{})
	expect.NoError(t, err)
	testenv.Eventually(t, func() error {
		_, err := alpha.Flunders("a").Create(ctx, &v1alpha1.Flunder{ObjectMeta: metav1.ObjectMeta{Name: "banned"}}, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		if !apierrors.IsForbidden(err) || !strings.Contains(err.Error(), "may not be used") {
			return fmt.Errorf("creating a banned flunder: %v", err)
		}
		return nil
	})

	for _, name := range []string{"kept", "changed", "deleted"} {
		_, err := alpha.Flunders("a").Create(ctx, &v1alpha1.Flunder{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: v1alpha1.FlunderSpec{Reference: "first"}}, metav1.CreateOptions{})
		expect.NoError(t, err)
	}
	changed, err := beta.Flunders("a").Get(ctx, "changed", metav1.GetOptions{})
	expect.NoError(t, err)
	changed.Spec = v1beta1.FlunderSpec{FlunderReference: "second", ReferenceType: v1beta1.FlunderReferenceType}
	_, err = beta.Flunders("a").Update(ctx, changed, metav1.UpdateOptions{})
	expect.NoError(t, err)
	if _, err = beta.Flunders("a").Update(ctx, changed, metav1.UpdateOptions{}); !apierrors.IsConflict(err) {
		t.Errorf("an update from an old version: got %v, want a conflict", err)
	}
	expect.NoError(t, alpha.Flunders("a").Delete(ctx, "deleted", metav1.DeleteOptions{}))

	testenv.Eventually(t, func() error {
		all, err := flunders.List(labels.Everything())
		var got []string
		for _, f := range all {
			got = append(got, f.Name+"="+f.Spec.FlunderReference)
		}
		if slices.Sort(got); err == nil && !slices.Equal(got, []string{"changed=second", "kept=first"}) {
			err = fmt.Errorf("the informer has %v", got)
		}
		return err
	})

	// The sample's registries embed the generic store, which is all that sharing needs.
	listed, err := alpha.Flunders("a").List(ctx, metav1.ListOptions{})
	expect.NoError(t, err)
	if len(listed.Items) != 2 || cache.Status().Memory.Shared == 0 {
		t.Errorf("listed %d flunders, and the cache holds %+v", len(listed.Items), cache.Status().Memory)
	}

	// Flunders have a store for each version. Each informer's watch is on one of ours.
	testenv.Eventually(t, func() error {
		var got []string
		for _, r := range cache.Status().Resources {
			got = append(got, fmt.Sprintf("%s %s objects=%d watchers=%d", r.Resource, r.State, r.Objects, r.Watchers))
		}
		want := []string{"fischers Ready objects=1 watchers=1", "flunders Ready objects=2 watchers=0", "flunders Ready objects=2 watchers=1"}
		if !slices.Equal(got, want) {
			return fmt.Errorf("status: got %q, want %q", got, want)
		}
		return nil
	})
}
