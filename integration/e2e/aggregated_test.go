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
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/testenv"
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
			c.admin.run(t, "create", "namespace", scenario.name)
			c.admin.run(t, "config", "set-context", "--current", "--namespace="+scenario.name)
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
	c.admin.prints(t, "deployment.apps/crowsnest-example created (server dry run)",
		"apply", "--dry-run=server", "--warnings-as-errors", "-f", filepath.Join(manifests, "2-deployment.yaml"))
	c.admin.prints(t, "service/crowsnest-example replaced (server dry run)",
		"replace", "--dry-run=server", "--warnings-as-errors", "-f", filepath.Join(manifests, "3-service.yaml"))
}

func testApply(t *testing.T, c *cluster, _ string) {
	harbor := writeFile(t, "apiVersion: fleet.example.com/v1alpha1\nkind: Harbor\nmetadata: {name: cork}\nspec: {country: Ireland}\n")
	c.admin.prints(t, "harbor.fleet.example.com/cork created", "apply", "-f", harbor)
	c.admin.prints(t, "harbor.fleet.example.com/cork unchanged", "apply", "-f", harbor)

	c.admin.prints(t, "ship.fleet.example.com/tern created", "apply", "-f", writeFile(t, ship("name: tern", "harbor: cork, crew: 3")))
	c.admin.prints(t, "ship.fleet.example.com/tern configured", "apply", "-f", writeFile(t, ship("name: tern", "crew: 4")))
	c.admin.prints(t, `2 {"crew":4}`, "get", "ship/tern", "-o=jsonpath={.metadata.generation} {.spec}")

	c.admin.fails(t, `unknown field "spec.sails"`, "apply", "-f", writeFile(t, ship("name: odd", "sails: 2")))
	c.admin.fails(t, "spec.crew: Invalid value", "apply", "-f", writeFile(t, ship("name: odd", "crew: -1")))
	c.admin.fails(t, `namespaces "nowhere" not found`, "apply", "-f", writeFile(t, ship("name: odd, namespace: nowhere", "")))
	if out := c.admin.run(t, "explain", "ship.spec.crew"); !strings.Contains(out, "people on board") {
		t.Errorf("kubectl explain printed %q", out)
	}
}

func testServerSideApply(t *testing.T, c *cluster, _ string) {
	apply := func(manager, spec string, more ...string) []string {
		return append([]string{"apply", "--server-side", "--field-manager=" + manager, "-f", writeFile(t, ship("name: tern", spec))}, more...)
	}
	c.admin.run(t, apply("pilot", "harbor: cork")...)
	c.admin.run(t, apply("bosun", "crew: 3")...)
	c.admin.prints(t, `{"crew":3,"harbor":"cork"}`, "get", "ship/tern", "-o=jsonpath={.spec}")

	c.admin.fails(t, `conflict with "pilot": .spec.harbor`, apply("bosun", "harbor: oslo")...)
	c.admin.run(t, apply("bosun", "harbor: oslo", "--force-conflicts")...)
	c.admin.prints(t, `{"harbor":"oslo"}`, "get", "ship/tern", "-o=jsonpath={.spec}")
}

func testWatchTable(t *testing.T, c *cluster, _ string) {
	c.admin.run(t, "apply", "-f", writeFile(t, ship("name: tern", "harbor: cork, crew: 3")))
	watch := c.admin.background(t, "get", "ships", "-w", "--output-watch-events")
	watch.expect(t, `^EVENT +NAME +HARBOR +CREW +DOCKED +AGE$`, `^ADDED +tern +cork +3 `)

	c.admin.run(t, "apply", "-f", writeFile(t, ship("name: petrel", "harbor: oslo, crew: 8")))
	c.admin.run(t, "patch", "ship/tern", "-p", `{"spec":{"crew":5}}`)
	c.admin.run(t, "delete", "ship/petrel")
	watch.expect(t, `^ADDED +petrel +oslo +8 `, `^MODIFIED +tern +cork +5 `, `^DELETED +petrel +oslo +8 `)
	if headers := strings.Count(watch.String(), "HARBOR"); headers != 1 {
		t.Errorf("got %d headers, want 1", headers)
	}
}

func testSelectors(t *testing.T, c *cluster, _ string) {
	c.admin.run(t, "apply", "-f", writeFile(t,
		ship("name: a, labels: {rig: sloop}", "harbor: cork")+
			ship("name: b, labels: {rig: sloop}", "harbor: oslo")+
			ship("name: c, labels: {rig: ketch}", "harbor: cork")+
			ship("name: d", "")))
	c.admin.prints(t, "a b", "get", "ships", names, "-l", "rig=sloop")
	c.admin.prints(t, "c d", "get", "ships", names, "-l", "rig notin (sloop)")
	c.admin.prints(t, "a c", "get", "ships", names, "--field-selector=spec.harbor=cork")
	c.admin.prints(t, "b", "get", "ships", names, "-l", "rig", "--field-selector=spec.harbor!=cork")
	c.admin.fails(t, "spec.crew", "get", "ships", "--field-selector=spec.crew=3")

	// A ship that enters the selector is added. One that leaves is deleted, as it last matched.
	watch := c.admin.background(t, "get", "ships", "-w", "--output-watch-events", "--field-selector=spec.harbor=oslo")
	watch.expect(t, `^ADDED +b +oslo `)
	c.admin.run(t, "patch", "ship/d", "-p", `{"spec":{"crew":1}}`)
	c.admin.run(t, "patch", "ship/a", "-p", `{"spec":{"harbor":"oslo"}}`)
	c.admin.run(t, "patch", "ship/b", "-p", `{"spec":{"harbor":"cork"}}`)
	watch.expect(t, `^ADDED +a +oslo `, `^DELETED +b +oslo `)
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
	c.admin.run(t, "apply", "-f", writeFile(t, fleet.String()))

	// At this verbosity kubectl logs each request.
	out := c.admin.run(t, "get", "ships", "--chunk-size=3", "--no-headers", "-v=6")
	got := regexp.MustCompile(`(?m)^ship-\d`).FindAllString(out, -1)
	if fmt.Sprint(got) != fmt.Sprint(want) || strings.Count(out, "limit=3") != 3 || strings.Count(out, "continue=") != 2 {
		t.Errorf("want %v in three pages, got:\n%s", want, out)
	}
}

func testWait(t *testing.T, c *cluster, _ string) {
	c.admin.run(t, "apply", "-f", writeFile(t, ship("name: tern", "")))
	c.admin.fails(t, "timed out", "wait", "ship/tern", "--for=condition=Inspected", "--timeout=1s")

	waiting := c.admin.background(t, "wait", "ship/tern", "--for=condition=Inspected", "--timeout=1m", "-v=6")
	waiting.expect(t, "watch=true") // so that only an event can end the wait
	c.admin.run(t, "patch", "ship/tern", "--subresource=status", "-p",
		`{"status":{"conditions":[{"type":"Inspected","status":"True","reason":"Test","lastTransitionTime":"2020-01-01T00:00:00Z"}]}}`)
	waiting.succeeds(t)
	waiting.expect(t, "tern condition met")
}

func testFinalizers(t *testing.T, c *cluster, _ string) {
	c.admin.run(t, "apply", "-f", writeFile(t, ship("name: tern, finalizers: [fleet.example.com/unload]", "")))
	deleting := c.admin.background(t, "delete", "ship/tern", "-v=6")
	deleting.expect(t, "watch=true")
	if at := c.admin.run(t, "get", "ship/tern", "-o=jsonpath={.metadata.deletionTimestamp}"); at == "" {
		t.Error("the ship is not marked for deletion")
	}

	c.admin.run(t, "patch", "ship/tern", "--type=merge", "-p", `{"metadata":{"finalizers":null}}`)
	deleting.succeeds(t)
	c.admin.fails(t, "NotFound", "get", "ship/tern")
}

func testRBAC(t *testing.T, c *cluster, namespace string) {
	c.admin.run(t, "apply", "-f", writeFile(t, ship("name: tern", "")))
	c.sailor.fails(t, `User "sailor" cannot list resource "ships"`, "get", "ships", "-n", namespace)

	c.admin.run(t, "create", "rolebinding", "sailor", "--clusterrole=crowsnest-example:view", "--user=sailor")
	testenv.Eventually(t, func() error {
		_, err := c.sailor.try("get", "ships", "-n", namespace)
		return err
	})
	c.sailor.prints(t, "tern", "get", "ships", names, "-n", namespace)
	c.sailor.fails(t, `User "sailor" cannot delete resource "ships"`, "delete", "ship/tern", "-n", namespace)
	c.sailor.fails(t, `User "sailor" cannot list resource "ships"`, "get", "ships", "--all-namespaces")
}

// testDelegation goes straight to each replica. Through the front door, the
// kube-apiserver refuses first, which shows nothing about the replica's own checks.
func testDelegation(t *testing.T, c *cluster, _ string) {
	const ships = "/apis/fleet.example.com/v1alpha1/ships"
	for _, r := range c.replicas {
		for _, path := range []string{ships, cacher.StatusPath} {
			expect.NoError(t, wantStatus(c.direct(r, ""), path, http.StatusForbidden))
			expect.NoError(t, wantStatus(c.direct(r, "unknown"), path, http.StatusUnauthorized))
			expect.NoError(t, wantStatus(c.direct(r, c.sailor.token), path, http.StatusForbidden))
			expect.NoError(t, wantStatus(c.direct(r, c.admin.token), path, http.StatusOK))
		}
		response, _, err := get(c.direct(r, c.admin.token), ships)
		expect.NoError(t, err)
		if response.Header.Get(flowcontrolv1.ResponseHeaderMatchedFlowSchemaUID) == "" {
			t.Error("priority and fairness did not classify the request")
		}
	}

	c.admin.run(t, "create", "clusterrolebinding", "sailor", "--clusterrole=crowsnest-example:monitor", "--user=sailor")
	testenv.Eventually(t, func() error { // once the cached refusal has expired
		return wantStatus(c.direct(c.replicas[0], c.sailor.token), cacher.StatusPath, http.StatusOK)
	})
}
