//go:build e2e

package e2e

import (
	"fmt"
	"net/http"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	flowcontrolv1 "k8s.io/api/flowcontrol/v1"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/program"
	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestBehindKubeAPIServer(t *testing.T) {
	c := startCluster(t)
	// Each scenario has a namespace of its own name, so that any can run alone.
	for _, scenario := range []struct {
		name string
		run  func(t *testing.T, c *cluster, namespace string)
	}{
		{"manifests", testManifests},
		{"apply", testApply},
		{"server-side-apply", testServerSideApply},
		{"watch-table", testWatchTable},
		{"selectors", testSelectors},
		{"chunks", testChunks},
		{"wait", testWait},
		{"finalizers", testFinalizers},
		{"rbac", testRBAC},
		{"delegation", testDelegation},
		{"rolling-restart", testRollingRestart},
	} {
		t.Run(scenario.name, func(t *testing.T) {
			c.admin.Run(t, "create", "namespace", scenario.name)
			c.admin.Run(t, "config", "set-context", "--current", "--namespace="+scenario.name)
			scenario.run(t, c, scenario.name)
		})
	}
}

// ship returns a manifest. metadata and spec are the insides of YAML flow mappings.
func ship(metadata, spec string) string {
	return fmt.Sprintf("---\napiVersion: fleet.example.com/v1alpha1\nkind: Ship\nmetadata: {%s}\nspec: {%s}\n", metadata, spec)
}

const names = "-o=jsonpath={.items[*].metadata.name}"

func testManifests(t *testing.T, c *cluster, _ string) {
	// The namespace turns breaches of the restricted Pod Security Standard into warnings.
	c.admin.Prints(t, "deployment.apps/crowsnest-example created (server dry run)",
		"apply", "--dry-run=server", "--warnings-as-errors", "-f", filepath.Join(manifests, "2-deployment.yaml"))
	c.admin.Prints(t, "service/crowsnest-example replaced (server dry run)",
		"replace", "--dry-run=server", "--warnings-as-errors", "-f", filepath.Join(manifests, "3-service.yaml"))
}

func testApply(t *testing.T, c *cluster, _ string) {
	harbor := program.WriteFile(t, "apiVersion: fleet.example.com/v1alpha1\nkind: Harbor\nmetadata: {name: cork}\nspec: {country: Ireland}\n")
	c.admin.Prints(t, "harbor.fleet.example.com/cork created", "apply", "-f", harbor)
	c.admin.Prints(t, "harbor.fleet.example.com/cork unchanged", "apply", "-f", harbor)

	c.admin.Prints(t, "ship.fleet.example.com/tern created", "apply", "-f", program.WriteFile(t, ship("name: tern", "harbor: cork, crew: 3")))
	c.admin.Prints(t, "ship.fleet.example.com/tern configured", "apply", "-f", program.WriteFile(t, ship("name: tern", "crew: 4")))
	c.admin.Prints(t, `2 {"crew":4}`, "get", "ship/tern", "-o=jsonpath={.metadata.generation} {.spec}")

	c.admin.Fails(t, `unknown field "spec.sails"`, "apply", "-f", program.WriteFile(t, ship("name: odd", "sails: 2")))
	c.admin.Fails(t, "spec.crew: Invalid value", "apply", "-f", program.WriteFile(t, ship("name: odd", "crew: -1")))
	c.admin.Fails(t, `namespaces "nowhere" not found`, "apply", "-f", program.WriteFile(t, ship("name: odd, namespace: nowhere", "")))
	if out := c.admin.Run(t, "explain", "ship.spec.crew"); !strings.Contains(out, "people on board") {
		t.Errorf("kubectl explain printed %q", out)
	}
}

func testServerSideApply(t *testing.T, c *cluster, _ string) {
	apply := func(manager, spec string, more ...string) []string {
		return append([]string{"apply", "--server-side", "--field-manager=" + manager, "-f", program.WriteFile(t, ship("name: tern", spec))}, more...)
	}
	c.admin.Run(t, apply("pilot", "harbor: cork")...)
	c.admin.Run(t, apply("bosun", "crew: 3")...)
	c.admin.Prints(t, `{"crew":3,"harbor":"cork"}`, "get", "ship/tern", "-o=jsonpath={.spec}")

	c.admin.Fails(t, `conflict with "pilot": .spec.harbor`, apply("bosun", "harbor: oslo")...)
	c.admin.Run(t, apply("bosun", "harbor: oslo", "--force-conflicts")...)
	c.admin.Prints(t, `{"harbor":"oslo"}`, "get", "ship/tern", "-o=jsonpath={.spec}")
}

func testWatchTable(t *testing.T, c *cluster, _ string) {
	c.admin.Run(t, "apply", "-f", program.WriteFile(t, ship("name: tern", "harbor: cork, crew: 3")))
	watch := c.admin.Background(t, "get", "ships", "-w", "--output-watch-events")
	watch.Expect(t, `^EVENT +NAME +HARBOR +CREW +DOCKED +AGE$`, `^ADDED +tern +cork +3 `)

	c.admin.Run(t, "apply", "-f", program.WriteFile(t, ship("name: petrel", "harbor: oslo, crew: 8")))
	c.admin.Run(t, "patch", "ship/tern", "-p", `{"spec":{"crew":5}}`)
	c.admin.Run(t, "delete", "ship/petrel")
	watch.Expect(t, `^ADDED +petrel +oslo +8 `, `^MODIFIED +tern +cork +5 `, `^DELETED +petrel +oslo +8 `)
	if headers := strings.Count(watch.String(), "HARBOR"); headers != 1 {
		t.Errorf("got %d headers, want 1", headers)
	}
}

func testSelectors(t *testing.T, c *cluster, _ string) {
	c.admin.Run(t, "apply", "-f", program.WriteFile(t,
		ship("name: a, labels: {rig: sloop}", "harbor: cork")+
			ship("name: b, labels: {rig: sloop}", "harbor: oslo")+
			ship("name: c, labels: {rig: ketch}", "harbor: cork")+
			ship("name: d", "")))
	c.admin.Prints(t, "a b", "get", "ships", names, "-l", "rig=sloop")
	c.admin.Prints(t, "c d", "get", "ships", names, "-l", "rig notin (sloop)")
	c.admin.Prints(t, "a c", "get", "ships", names, "--field-selector=spec.harbor=cork")
	c.admin.Prints(t, "b", "get", "ships", names, "-l", "rig", "--field-selector=spec.harbor!=cork")
	c.admin.Fails(t, "spec.crew", "get", "ships", "--field-selector=spec.crew=3")

	// A ship that enters the selector is added. One that leaves is deleted, as it last matched.
	watch := c.admin.Background(t, "get", "ships", "-w", "--output-watch-events", "--field-selector=spec.harbor=oslo")
	watch.Expect(t, `^ADDED +b +oslo `)
	c.admin.Run(t, "patch", "ship/d", "-p", `{"spec":{"crew":1}}`)
	c.admin.Run(t, "patch", "ship/a", "-p", `{"spec":{"harbor":"oslo"}}`)
	c.admin.Run(t, "patch", "ship/b", "-p", `{"spec":{"harbor":"cork"}}`)
	watch.Expect(t, `^ADDED +a +oslo `, `^DELETED +b +oslo `)
	if stray := regexp.MustCompile(`(?m)^\w+ +[cd] .*`).FindString(watch.String()); stray != "" {
		t.Errorf("the watch shows a ship that never matched: %s", stray)
	}
}

func testChunks(t *testing.T, c *cluster, _ string) {
	var fleet strings.Builder
	var want []string
	for i := range 7 {
		want = append(want, fmt.Sprint("ship-", i))
		fleet.WriteString(ship("name: "+want[i], ""))
	}
	c.admin.Run(t, "apply", "-f", program.WriteFile(t, fleet.String()))

	// At this verbosity kubectl logs each request.
	out := c.admin.Run(t, "get", "ships", "--chunk-size=3", "--no-headers", "-v=6")
	got := regexp.MustCompile(`(?m)^ship-\d`).FindAllString(out, -1)
	if fmt.Sprint(got) != fmt.Sprint(want) || strings.Count(out, "limit=3") != 3 || strings.Count(out, "continue=") != 2 {
		t.Errorf("want %v in three pages, got:\n%s", want, out)
	}
}

func testWait(t *testing.T, c *cluster, _ string) {
	c.admin.Run(t, "apply", "-f", program.WriteFile(t, ship("name: tern", "")))
	c.admin.Fails(t, "timed out", "wait", "ship/tern", "--for=condition=Inspected", "--timeout=1s")

	waiting := c.admin.Background(t, "wait", "ship/tern", "--for=condition=Inspected", "--timeout=1m", "-v=6")
	waiting.Expect(t, "watch=true") // so that only an event can end the wait
	c.admin.Run(t, "patch", "ship/tern", "--subresource=status", "-p",
		`{"status":{"conditions":[{"type":"Inspected","status":"True","reason":"Test","lastTransitionTime":"2020-01-01T00:00:00Z"}]}}`)
	waiting.Succeeds(t)
	waiting.Expect(t, "tern condition met")
}

func testFinalizers(t *testing.T, c *cluster, _ string) {
	c.admin.Run(t, "apply", "-f", program.WriteFile(t, ship("name: tern, finalizers: [fleet.example.com/unload]", "")))
	deleting := c.admin.Background(t, "delete", "ship/tern", "-v=6")
	deleting.Expect(t, "watch=true")
	if at := c.admin.Run(t, "get", "ship/tern", "-o=jsonpath={.metadata.deletionTimestamp}"); at == "" {
		t.Error("the ship is not marked for deletion")
	}

	c.admin.Run(t, "patch", "ship/tern", "--type=merge", "-p", `{"metadata":{"finalizers":null}}`)
	deleting.Succeeds(t)
	c.admin.Fails(t, "NotFound", "get", "ship/tern")
}

func testRBAC(t *testing.T, c *cluster, namespace string) {
	c.admin.Run(t, "apply", "-f", program.WriteFile(t, ship("name: tern", "")))
	c.sailor.Fails(t, `User "sailor" cannot list resource "ships"`, "get", "ships", "-n", namespace)

	c.admin.Run(t, "create", "rolebinding", "sailor", "--clusterrole=crowsnest-example:view", "--user=sailor")
	testenv.Eventually(t, func() error {
		_, err := c.sailor.Try("get", "ships", "-n", namespace)
		return err
	})
	c.sailor.Prints(t, "tern", "get", "ships", names, "-n", namespace)
	c.sailor.Fails(t, `User "sailor" cannot delete resource "ships"`, "delete", "ship/tern", "-n", namespace)
	c.sailor.Fails(t, `User "sailor" cannot list resource "ships"`, "get", "ships", "--all-namespaces")
}

// testDelegation goes straight to each replica. Through the front door, the
// kube-apiserver refuses first, which shows nothing about the replica's own checks.
func testDelegation(t *testing.T, c *cluster, _ string) {
	const ships = "/apis/fleet.example.com/v1alpha1/ships"
	for _, r := range c.replicas {
		for _, path := range []string{ships, cacher.StatusPath} {
			expect.NoError(t, wantStatus(c.direct(r, ""), path, http.StatusForbidden))
			expect.NoError(t, wantStatus(c.direct(r, "unknown"), path, http.StatusUnauthorized))
			expect.NoError(t, wantStatus(c.direct(r, c.sailor.Token), path, http.StatusForbidden))
			expect.NoError(t, wantStatus(c.direct(r, c.admin.Token), path, http.StatusOK))
		}
		response, _, err := get(c.direct(r, c.admin.Token), ships)
		expect.NoError(t, err)
		if response.Header.Get(flowcontrolv1.ResponseHeaderMatchedFlowSchemaUID) == "" {
			t.Error("priority and fairness did not classify the request")
		}
	}

	c.admin.Run(t, "create", "clusterrolebinding", "sailor", "--clusterrole=crowsnest-example:monitor", "--user=sailor")
	testenv.Eventually(t, func() error { // once the cached refusal has expired
		return wantStatus(c.direct(c.replicas[0], c.sailor.Token), cacher.StatusPath, http.StatusOK)
	})
}
