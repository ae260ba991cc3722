//go:build kube

package kube

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/program"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// TestControllerManager has one controller manager work before and after the server is killed.
func TestControllerManager(t *testing.T) {
	t.Parallel()
	s := newServer(t, crowsnest, testenv.StartEtcd(t)).start(t)
	expect.NoError(t, s.Define(patience(t), beacon))
	program.Spawn(t, exec.Command("kube-controller-manager",
		"--kubeconfig="+s.admin.Kubeconfig, "--bind-address=127.0.0.1", "--secure-port=0", "--leader-elect=false",
		"--controllers=deployment,replicaset,garbagecollector,namespace,serviceaccount",
		"--kube-api-qps=200", "--kube-api-burst=200",
	))

	const namespace = "--namespace=fleet"
	kubectl := func(args ...string) string { return s.admin.Run(t, append(args, namespace)...) }
	awaitPods := func(deployment, image string, n int) {
		t.Helper()
		s.await(t, words(strings.Repeat(image+" ", n)), "get", "pods", namespace, "--selector=app="+deployment, "--output=jsonpath={.items[*].spec.containers[0].image}")
		s.await(t, fmt.Sprint(n), "get", "deployment", deployment, namespace, "--output=jsonpath={.status.updatedReplicas}")
	}
	kubectl("create", "namespace", "fleet")
	for _, name := range []string{"tern", "petrel"} {
		kubectl("create", "deployment", name, "--image=example.com/bird:1", "--replicas=5")
		awaitPods(name, "example.com/bird:1", 5)
	}
	kubectl("create", "-f", program.WriteFile(t, fmt.Sprintf(`
		{"apiVersion": %[1]q, "kind": "Beacon", "metadata": {"name": "free"}}
		{"apiVersion": %[1]q, "kind": "Beacon", "metadata": {"name": "owned",
			"ownerReferences": [{"apiVersion": "apps/v1", "kind": "Deployment", "name": "tern", "uid": %[2]q}]}}`,
		beacon.GroupVersion(), kubectl("get", "deployment", "tern", "--output=jsonpath={.metadata.uid}"))))
	s.expectNoTrouble(t)

	// The server dies in the middle of the controllers' work.
	kubectl("scale", "deployment", "petrel", "--replicas=40")
	s.Kill()
	s.start(t)
	awaitPods("petrel", "example.com/bird:1", 40)

	// No Pod ever becomes ready, so a rolling update would not finish.
	kubectl("patch", "deployment", "tern", "--type=json", `--patch=[
		{"op": "replace", "path": "/spec/strategy", "value": {"type": "Recreate"}},
		{"op": "replace", "path": "/spec/template/spec/containers/0/image", "value": "example.com/bird:2"}]`)
	awaitPods("tern", "example.com/bird:2", 5)

	kubectl("delete", "deployment", "tern")
	s.await(t, "", "get", "replicasets,pods", namespace, "--selector=app=tern", names)
	s.await(t, "free", "get", "beacons", namespace, names)

	kubectl("delete", "namespace", "fleet")
	s.admin.Fails(t, "not found", "get", "namespace", "fleet")
	s.admin.Prints(t, "", "get", "deployments,replicasets,pods,beacons", "--all-namespaces", names)
	s.stop(t)
}
