//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/testenv"
)

// user is a client of the kube-apiserver.
type user struct {
	cluster                 *cluster
	token, home, kubeconfig string
}

func (c *cluster) newUser(token string) *user {
	u := &user{cluster: c, token: token, home: c.t.TempDir()}
	u.kubeconfig = filepath.Join(u.home, "kubeconfig")
	expect.NoError(c.t, clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{"e2e": {Server: "https://" + c.address, CertificateAuthorityData: c.ca.pem}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{"e2e": {Token: token}},
		Contexts:       map[string]*clientcmdapi.Context{"e2e": {Cluster: "e2e", AuthInfo: "e2e"}},
		CurrentContext: "e2e",
	}, u.kubeconfig))
	return u
}

func (u *user) config() *rest.Config {
	c := u.cluster
	return &rest.Config{Host: "https://" + c.address, BearerToken: u.token, QPS: -1, TLSClientConfig: rest.TLSClientConfig{CAData: c.ca.pem}}
}

// kubectl gets a home of its own, so that it neither reads nor writes the developer's.
func (u *user) kubectl(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "kubectl", args...)
	cmd.Env = append(os.Environ(), "HOME="+u.home, "KUBECONFIG="+u.kubeconfig)
	return cmd
}

// try runs kubectl and returns all that it printed.
func (u *user) try(args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*testenv.Timeout)
	defer cancel()
	out, err := u.kubectl(ctx, args...).CombinedOutput()
	if err != nil {
		err = fmt.Errorf("kubectl %s: %w\n%s", strings.Join(args, " "), err, out)
	}
	return strings.TrimSpace(string(out)), err
}

func (u *user) run(t *testing.T, args ...string) string {
	t.Helper()
	out, err := u.try(args...)
	expect.NoError(t, err)
	return out
}

// prints runs kubectl and compares its output, word for word.
func (u *user) prints(t *testing.T, want string, args ...string) {
	t.Helper()
	if got := strings.Join(strings.Fields(u.run(t, args...)), " "); got != want {
		t.Fatalf("kubectl %s:\n got %q\nwant %q", strings.Join(args, " "), got, want)
	}
}

// fails runs kubectl and expects an error that mentions want.
func (u *user) fails(t *testing.T, want string, args ...string) {
	t.Helper()
	if out, err := u.try(args...); err == nil || !strings.Contains(out, want) {
		t.Fatalf("kubectl %s: got %q (%v), want a failure with %q", strings.Join(args, " "), out, err, want)
	}
}

// background starts a kubectl that ends with t at the latest.
func (u *user) background(t *testing.T, args ...string) *process {
	t.Helper()
	return spawn(t, u.kubectl(t.Context(), args...))
}
