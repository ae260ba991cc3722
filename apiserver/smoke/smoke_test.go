package smoke

import (
	"context"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/localkube"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

const binary = "../../bin/crowsnest-apiserver"

// A collection is a resource behind one of the server's four getters.
type collection struct {
	resource  schema.GroupVersionResource
	namespace string
	// object makes a valid object from a word.
	object func(word string) string
}

var (
	beacon = schema.GroupVersionKind{Group: "smoke.example.com", Version: "v1", Kind: "Beacon"}

	collections = []collection{
		{schema.GroupVersionResource{Version: "v1", Resource: "configmaps"}, "default", template(
			`{"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":"WORD"},"data":{"word":"WORD"}}`)},
		{beacon.GroupVersion().WithResource("beacons"), "default", template(
			`{"apiVersion":"smoke.example.com/v1","kind":"Beacon","metadata":{"name":"WORD"},"spec":{"word":"WORD"}}`)},
		{schema.GroupVersionResource{Group: "apiextensions.k8s.io", Version: "v1", Resource: "customresourcedefinitions"}, "", template(
			`{"apiVersion":"apiextensions.k8s.io/v1","kind":"CustomResourceDefinition","metadata":{"name":"things.WORD.example.com"},
			"spec":{"group":"WORD.example.com","scope":"Cluster","names":{"kind":"Thing","plural":"things"},
			"versions":[{"name":"v1","served":true,"storage":true,"schema":{"openAPIV3Schema":{"type":"object"}}}]}}`)},
		// With no service, the aggregator dials nothing.
		{schema.GroupVersionResource{Group: "apiregistration.k8s.io", Version: "v1", Resource: "apiservices"}, "", template(
			`{"apiVersion":"apiregistration.k8s.io/v1","kind":"APIService","metadata":{"name":"v1.WORD.example.org"},
			"spec":{"group":"WORD.example.org","version":"v1","groupPriorityMinimum":100,"versionPriority":100}}`)},
	}
)

func template(text string) func(string) string {
	return func(word string) string { return strings.ReplaceAll(text, "WORD", word) }
}

// TestAdoptAndRollBack runs stock, Crowsnest and stock again on one etcd. Each must serve what the
// others wrote, deliver its own writes to watches, and shut down cleanly.
func TestAdoptAndRollBack(t *testing.T) {
	etcd := testenv.StartEtcd(t).Endpoints()[0]
	written := make([][]string, len(collections))
	for _, phase := range []struct {
		name      string
		crowsnest bool
	}{{"before", false}, {"adopted", true}, {"rolled-back", false}} {
		passed := t.Run(phase.name, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
			defer cancel()
			server := start(ctx, t, etcd, phase.crowsnest)
			expect.NoError(t, server.Define(ctx, beacon))
			for i, c := range collections {
				written[i] = append(written[i], c.exercise(ctx, t, server, phase.name, written[i]))
			}
			if phase.crowsnest {
				expectCrowsnest(ctx, t, server)
			} else {
				expectStock(ctx, t, server)
			}
			expect.NoError(t, server.Stop())
		})
		if !passed {
			return
		}
	}
}

func start(ctx context.Context, t *testing.T, etcd string, crowsnest bool) *localkube.Server {
	log, err := os.Create(filepath.Join(t.TempDir(), "server.log"))
	expect.NoError(t, err)
	t.Cleanup(func() {
		expect.NoError(t, log.Close())
		if text, _ := os.ReadFile(log.Name()); t.Failed() {
			t.Logf("the end of the server's log:\n%s", text[max(len(text)-8000, 0):])
		}
	})
	identity, err := localkube.NewIdentity(testenv.ReserveAddress(t))
	expect.NoError(t, err)
	server, err := localkube.Start(ctx, localkube.Config{
		Binary: binary, Etcd: etcd, Crowsnest: crowsnest, Identity: identity, Log: log, Flags: []string{"--crowsnest-memory-budget=48Mi"},
	})
	expect.NoError(t, err)
	t.Cleanup(server.Kill)
	return server
}

// exercise expects the earlier objects in a list and a watch-list. It then creates one more,
// expects it on that watch, and returns its name.
func (c collection) exercise(ctx context.Context, t *testing.T, server *localkube.Server, word string, earlier []string) string {
	client := dynamic.NewForConfigOrDie(server.RESTConfig()).Resource(c.resource).Namespace(c.namespace)
	const label = "smoke"
	list, err := client.List(ctx, metav1.ListOptions{LabelSelector: label})
	expect.NoError(t, err)
	var listed []string
	for _, item := range list.Items {
		listed = append(listed, item.GetName())
	}

	stream, err := client.Watch(ctx, metav1.ListOptions{
		LabelSelector: label, SendInitialEvents: new(true), AllowWatchBookmarks: true, ResourceVersionMatch: metav1.ResourceVersionMatchNotOlderThan,
	})
	expect.NoError(t, err)
	defer stream.Stop()
	var initial []string
	for event := next(t, stream); event.Type != watch.Bookmark; event = next(t, stream) {
		initial = append(initial, nameOf(event))
	}
	if want := slices.Sorted(slices.Values(earlier)); !slices.Equal(listed, want) || !slices.Equal(initial, want) {
		t.Errorf("%s: listed %q and watch-listed %q, want %q", c.resource.Resource, listed, initial, want)
	}

	object := &unstructured.Unstructured{}
	expect.NoError(t, object.UnmarshalJSON([]byte(c.object(word))))
	object.SetLabels(map[string]string{label: word})
	_, err = client.Create(ctx, object, metav1.CreateOptions{})
	expect.NoError(t, err)
	event := next(t, stream)
	for event.Type != watch.Added {
		event = next(t, stream)
	}
	if nameOf(event) != object.GetName() {
		t.Errorf("%s: the watch added %q, want %q", c.resource.Resource, nameOf(event), object.GetName())
	}
	return object.GetName()
}

func next(t *testing.T, stream watch.Interface) watch.Event {
	t.Helper()
	event, open := <-stream.ResultChan()
	if !open || event.Type == watch.Error {
		t.Fatalf("the watch ended: %v", event.Object)
	}
	return event
}

func nameOf(event watch.Event) string { return event.Object.(*unstructured.Unstructured).GetName() }

// expectCrowsnest checks that one Cacher, with the budget of the flag, holds all four collections.
func expectCrowsnest(ctx context.Context, t *testing.T, server *localkube.Server) {
	body, err := server.Get(ctx, cacher.StatusPath)
	expect.NoError(t, err)
	var status cacher.Status
	expect.NoError(t, json.Unmarshal(body, &status))
	if status.Memory.Budget != 48<<20 {
		t.Errorf("the budget is %d, want the flag's 48Mi", status.Memory.Budget)
	}
	for _, c := range collections {
		if !slices.ContainsFunc(status.Resources, func(r cacher.ResourceStatus) bool {
			return r.Group == c.resource.Group && r.Resource == c.resource.Resource && r.State == cacher.StateReady && r.Objects >= 2
		}) {
			t.Errorf("the status view shows no ready cache with the %s", c.resource.Resource)
		}
	}
	expectBriefView(ctx, t, server)
	if checks, err := server.Get(ctx, "/readyz?verbose"); err != nil || !strings.Contains(string(checks), "[+]crowsnest-caches") {
		t.Errorf("/readyz lacks Crowsnest's check: %v\n%s", err, checks)
	}
}

func expectBriefView(ctx context.Context, t *testing.T, server *localkube.Server) {
	brief, err := server.Get(ctx, cacher.StatusPath+"?format=text")
	expect.NoError(t, err)
	expect.AtMost(t, "lines of the view", strings.Count(string(brief), "\n"), 22)
	for _, part := range []string{"Health:     OK.", "Uncached:   events: ", "a full budget of 48Mi."} {
		expect.Contains(t, "the view", string(brief), part)
	}
	all, err := server.Get(ctx, cacher.StatusPath+"?format=text&all=true")
	expect.NoError(t, err)
	expect.Equal(t, "rows of events", strings.Count(string(all), "\nevents "), 1)
}

func expectStock(ctx context.Context, t *testing.T, server *localkube.Server) {
	if _, err := server.Get(ctx, cacher.StatusPath); !apierrors.IsNotFound(err) {
		t.Errorf("the status view gave %v, want 404", err)
	}
	metrics, err := server.Get(ctx, "/metrics")
	expect.NoError(t, err)
	if strings.Contains(string(metrics), "\ncrowsnest_") {
		t.Error("stock exports Crowsnest's metrics")
	}
}
