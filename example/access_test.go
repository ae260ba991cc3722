package example_test

import (
	"encoding/json"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/internal/expect"
)

const shipsPath = "/apis/fleet.example.com/v1alpha1/ships"

func TestOnlyTheGeneratedCredentialIsAdmitted(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "new")
	s := start(t, newOptions(dir))

	admin, err := clientcmd.BuildConfigFromFlags("", filepath.Join(dir, "kubeconfig"))
	expect.NoError(t, err)
	if admin.Insecure || !strings.HasPrefix(admin.Host, "https://127.0.0.1:") {
		t.Errorf("the kubeconfig points at %s (insecure: %t), want verified TLS on loopback", admin.Host, admin.Insecure)
	}
	wrongToken, unprivileged := s.ClientConfig(), s.ClientConfig()
	wrongToken.BearerToken = "wrong"
	unprivileged.Impersonate.UserName = "deckhand"

	for _, client := range []struct {
		name   string
		config *rest.Config
		want   int
	}{
		{"kubeconfig", admin, http.StatusOK},
		{"anonymous", rest.AnonymousClientConfig(admin), http.StatusUnauthorized},
		{"wrong token", wrongToken, http.StatusUnauthorized},
		{"user without rights", unprivileged, http.StatusForbidden},
	} {
		for _, path := range []string{shipsPath, cacher.StatusPath, "/apis", "/metrics", "/readyz"} {
			if code, body := get(t, client.config, path); code != client.want {
				t.Errorf("%s: GET %s: got %d, want %d: %.200s", client.name, path, code, client.want, body)
			}
		}
	}

	for name, want := range map[string]os.FileMode{".": 0o700, "etcd": 0o700, "kubeconfig": 0o600, "auth-header": 0o600, "server.key": 0o600} {
		info, err := os.Stat(filepath.Join(dir, name))
		expect.NoError(t, err)
		if got := info.Mode().Perm(); got != want {
			t.Errorf("%s has mode %v, want %v", name, got, want)
		}
	}
}

func TestAnExistingKubeconfigIsMadePrivate(t *testing.T) {
	dir := t.TempDir()
	kubeconfig := filepath.Join(dir, "kubeconfig")
	expect.NoError(t, os.WriteFile(kubeconfig, nil, 0o644))
	start(t, newOptions(dir))
	info, err := os.Stat(kubeconfig)
	expect.NoError(t, err)
	if got := info.Mode().Perm(); got != 0o600 {
		t.Errorf("got mode %v, want 0600", got)
	}
}

func TestStatusViewShowsBothResources(t *testing.T) {
	s := start(t, newOptions(t.TempDir()))
	// A consistent list returns only when the cache has caught up with the seeding.
	get(t, s.ClientConfig(), shipsPath)
	get(t, s.ClientConfig(), "/apis/fleet.example.com/v1alpha1/harbors")
	_, body := get(t, s.ClientConfig(), cacher.StatusPath)
	var status cacher.Status
	expect.NoError(t, json.Unmarshal([]byte(body), &status))
	objects := map[string]int{}
	for _, resource := range status.Resources {
		objects[resource.Resource] = resource.Objects
	}
	if want := map[string]int{"harbors": 2, "ships": 3}; !maps.Equal(objects, want) {
		t.Errorf("want the objects %v, got %s", want, body)
	}
}
