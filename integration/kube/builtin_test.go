//go:build kube

package kube

import (
	"encoding/json"
	"fmt"
	"regexp"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crowsnest/crowsnest/integration/testenv/program"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// testServices has two node ports to give away.
func testServices(t *testing.T, p pair) {
	const address = "10.0.0.10"
	fixed := func(name string) []string {
		return []string{"create", "service", "clusterip", name, "--tcp=80", "--clusterip=" + address}
	}
	p.run(t, fixed("first")...)
	p.fails(t, "already allocated", fixed("second")...)
	p.run(t, "delete", "service", "first")
	p.run(t, fixed("second")...)
	p.prints(t, "second", "get", "ipaddress", address, "--output=jsonpath={.spec.parentRef.name}")

	exposed := func(name string) []string { return []string{"create", "service", "nodeport", name, "--tcp=80"} }
	p.run(t, append(exposed("chosen"), "--node-port=30001")...)
	p.run(t, exposed("given")...)
	p.fails(t, "range is full", exposed("late")...)
	p.run(t, "delete", "service", "chosen")
	p.run(t, exposed("late")...)

	p.prints(t, "given NodePort ADDRESS <none> 80:30000/TCP AGE late NodePort ADDRESS <none> 80:30001/TCP AGE",
		"get", "services", "--no-headers", "--field-selector=spec.type=NodePort")
	p.prints(t, "second", "get", "services", names, "--field-selector=spec.clusterIP="+address)
	// The registry of Services sets defaults on what storage returns.
	expect.Contains(t, "the Services", p.run(t, "get", "services", "--output=yaml"), "ipFamilyPolicy: SingleStack")
}

func pod(name, image string) string {
	return fmt.Sprintf(`{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": %q, "labels": {"crew": "day"}},
		"spec": {"automountServiceAccountToken": false, "containers": [{"name": "main", "image": %q}]}}`, name, image)
}

// testPods plays scheduler and kubelet. No node exists, so the server has nothing to dial.
func testPods(t *testing.T, p pair) {
	p.run(t, "create", "serviceaccount", "default")
	p.create(t, pod("petrel", "example.com/bird:1")+pod("tern", "example.com/bird:1"))
	crew := p.watch(t, `^ADDED +tern`, "pods", "--selector=crew=day")

	bind := func(name string) {
		p.create(t, fmt.Sprintf(`{"apiVersion": "v1", "kind": "Binding", "metadata": {"name": %q}, "target": {"name": "mast"}}`, name))
	}
	bind("petrel")
	node := p.watch(t, `^ADDED +petrel`, "pods", "--field-selector=spec.nodeName=mast")
	p.run(t, "patch", "pod", "petrel", "--subresource=status", `--patch={"status": {"phase": "Running", "podIP": "192.0.2.1"}}`)
	p.prints(t, "petrel", "get", "pods", names, "--field-selector=status.phase=Running")
	p.run(t, "label", "pod", "petrel", "crew=night", "--overwrite")
	p.fails(t, "conflict", "apply", "--server-side", "-f", program.WriteFile(t, pod("tern", "example.com/bird:2")))
	bind("tern")
	p.run(t, "delete", "pod", "tern", "--wait=false")
	p.prints(t, "petrel 0/1 Running 0 AGE 192.0.2.1 mast <none> <none> tern 0/1 Terminating 0 AGE <none> mast <none> <none>",
		"get", "pods", "--output=wide", "--no-headers")
	expect.Contains(t, "the Pods", p.run(t, "get", "pods", "--output=json"), `"deletionGracePeriodSeconds": 30`)
	p.run(t, "delete", "pod", "tern", "--force")

	// A forced deletion first shortens the grace period.
	const ending = "MODIFIED tern MODIFIED tern DELETED tern"
	expect.Equal(t, "by label", changes(crew(`^DELETED +tern`)), "ADDED petrel ADDED tern MODIFIED petrel MODIFIED petrel DELETED petrel MODIFIED tern "+ending)
	expect.Equal(t, "by node", changes(node(`^DELETED +tern`)), "ADDED petrel MODIFIED petrel MODIFIED petrel ADDED tern "+ending)
}

// changes returns the type and the name from each line of a watch.
func changes(watch string) string {
	return strings.Join(regexp.MustCompile(`(?m)^\S+ \S+`).FindAllString(watch, -1), " ")
}

// testEvents relies on a short --event-ttl. Events are the one resource that has no cache.
func testEvents(t *testing.T, p pair) {
	path := "/api/v1/namespaces/" + p.namespace + "/events"
	event := program.WriteFile(t, `{"apiVersion": "v1", "kind": "Event", "metadata": {"name": "sighting"}, "reason": "Land",
		"involvedObject": {"kind": "Pod", "namespace": "`+p.namespace+`", "name": "tern"}}`)
	life := p.same(t, "the life of an Event", func(s *server) string {
		// Starting from a revision, the watch misses nothing, however late kubectl gets to it.
		var before metav1.List
		expect.NoError(t, json.Unmarshal(s.get(t, path), &before))
		s.admin.Run(t, p.scoped("create", "-f", event)...)
		watch := s.admin.Background(t, "get", "--raw", path+"?watch=true&fieldSelector=reason=Land&resourceVersion="+before.ResourceVersion)
		watch.Expect(t, `"ADDED".*"sighting"`, `"DELETED".*"sighting".*\n`)
		return watch.String()
	})
	expect.Equal(t, "events of the watch", len(strings.Split(life, "\n")), 2)
	p.prints(t, "", "get", "events", names)
	p.fails(t, "not found", "get", "events.events.k8s.io", "sighting")
}

// testRBAC has a user ask for what the administrator has just been served.
func testRBAC(t *testing.T, p pair) {
	const asSailor = "--as=sailor"
	p.run(t, "create", "configmap", "chart", "--from-literal=course=north")
	p.run(t, "create", "configmap", "orders", "--from-literal=course=sealed")
	all := p.run(t, "get", "configmaps", "--output=json")
	p.fails(t, "Forbidden", "get", "configmaps", "--output=json", asSailor)
	p.fails(t, "Forbidden", "get", "--raw=/debug/crowsnest", asSailor)

	p.run(t, "create", "role", "reader", "--verb=list", "--resource=configmaps", "--resource-name=chart")
	p.run(t, "create", "rolebinding", "sailor", "--role=reader", "--user=sailor")
	p.await(t, "chart", "get", "configmaps", names, "--field-selector=metadata.name=chart", asSailor)
	p.fails(t, "Forbidden", "get", "configmaps", "--field-selector=metadata.name=orders", asSailor)

	p.run(t, "patch", "role", "reader", "--type=json", `--patch=[{"op": "remove", "path": "/rules/0/resourceNames"}]`)
	p.await(t, "yes", "auth", "can-i", "list", "configmaps", asSailor)
	expect.Equal(t, "the user's list", p.run(t, "get", "configmaps", "--output=json", asSailor), all)
	p.fails(t, "Forbidden", "get", "configmaps", "--all-namespaces", asSailor)

	p.run(t, "delete", "rolebinding", "sailor")
	p.await(t, "no", "auth", "can-i", "list", "configmaps", asSailor)
	p.fails(t, "Forbidden", "get", "configmaps", "--output=json", asSailor)
}
