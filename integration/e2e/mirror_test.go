//go:build e2e

package e2e

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os/exec"
	"reflect"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/program"
	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestMirror(t *testing.T) {
	c := &cluster{t: t, etcd: testenv.StartEtcd(t).Endpoints()[0], address: testenv.ReserveAddress(t), ca: newCertificate(t, "kubernetes")}
	c.admin, c.sailor = c.newUser(rand.Text()), c.newUser(rand.Text())
	source := c.startKubeAPIServer()
	fast := c.admin.Config()
	fast.QPS = -1
	origin := kubernetes.NewForConfigOrDie(fast).CoreV1().ConfigMaps("default")
	create := func(name string) *corev1.ConfigMap {
		created, err := origin.Create(t.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"name": name}}}, metav1.CreateOptions{})
		expect.NoError(t, err)
		return created
	}
	const before = 600 // more than one page
	for i := range before {
		create(fmt.Sprint("before-", i))
	}

	address := testenv.ReserveAddress(t)
	process := program.Spawn(t, exec.Command(build(t, "mirror"), "--kubeconfig="+c.admin.Kubeconfig, "--secure-port="+portOf(t, address),
		"--tls-cert-file="+c.ca.certFile, "--tls-private-key-file="+c.ca.keyFile))
	at := func(u *program.User) *program.User { return program.NewUser(t, "https://"+address, c.ca.pem, u.Token) }
	admin := at(c.admin)
	process.Until(t, func() error { return wantStatus(admin.Config(), "/readyz", http.StatusOK) })
	client := kubernetes.NewForConfigOrDie(admin.Config())
	mirror := client.CoreV1().ConfigMaps("default")

	factory := informers.NewSharedInformerFactoryWithOptions(client, 0, informers.WithNamespace("default"))
	lister := factory.Core().V1().ConfigMaps().Lister()
	factory.Start(t.Context().Done())
	t.Cleanup(factory.Shutdown)
	expectMirrored := func(t *testing.T) {
		t.Helper()
		want, err := origin.List(t.Context(), metav1.ListOptions{})
		expect.NoError(t, err)
		program.Eventually(t, func() error {
			cached, err := mirror.List(t.Context(), metav1.ListOptions{ResourceVersion: "0"})
			informed, _ := lister.List(labels.Everything())
			if err != nil || !reflect.DeepEqual(cached.Items, want.Items) || len(informed) != len(want.Items) {
				return fmt.Errorf("the mirror has %d and its informer %d of %d, or others: %v", len(cached.Items), len(informed), len(want.Items), err)
			}
			return nil
		})
	}
	status := func(t *testing.T) cacher.ResourceStatus {
		var status cacher.Status
		expect.NoError(t, json.Unmarshal([]byte(admin.Run(t, "get", "--raw", cacher.StatusPath)), &status))
		return status.Resources[0]
	}

	t.Run("lists and informers follow the source", func(t *testing.T) {
		expectMirrored(t)
		changed := create("changed")
		changed.Data = map[string]string{"a": "b"}
		_, err := origin.Update(t.Context(), changed, metav1.UpdateOptions{})
		expect.NoError(t, errors.Join(err, origin.Delete(t.Context(), "before-0", metav1.DeleteOptions{})))
		expectMirrored(t)
		expect.Equal(t, "lists are shared", status(t).ListsShared, true)
		expect.Contains(t, "what is reduced", status(t).Reduced, "consistent reads go to the store")
	})
	t.Run("kubectl sees each write at once", func(t *testing.T) {
		create("fresh")
		admin.Prints(t, "configmap/fresh", "get", "configmap", "fresh", "-o", "name")
		admin.Prints(t, "configmap/fresh", "get", "configmaps", "-l", "name=fresh", "-o", "name")
		admin.Prints(t, "configmap/fresh", "get", "configmaps", "--field-selector", "metadata.name=fresh", "-o", "name")
		admin.Fails(t, "NotFound", "get", "configmap", "absent")
		paged := []string{"get", "configmaps", "--all-namespaces", "--chunk-size=100", "-o", "name"}
		expect.Equal(t, "a list in pages", admin.Run(t, paged...), c.admin.Run(t, paged...))
	})
	t.Run("it gives no more than the source would", func(t *testing.T) {
		admin.Fails(t, "MethodNotAllowed", "delete", "configmap", "fresh")
		at(c.sailor).Fails(t, "Forbidden", "get", "configmaps")
	})
	t.Run("it outlives a restart of the source", func(t *testing.T) {
		source.Stop(t, syscall.SIGTERM)
		c.startKubeAPIServer()
		create("restarted")
		expectMirrored(t)
	})
	process.Stop(t, syscall.SIGTERM)
}
