package program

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
)

// User runs kubectl with one credential.
type User struct {
	Token string
	// Kubeconfig is the path of the only one that its kubectl reads.
	Kubeconfig string

	url, home string
	ca        []byte
}

// NewUser returns a client of the server at url, whose certificate is signed by ca.
func NewUser(t *testing.T, url string, ca []byte, token string) *User {
	const name = "test"
	u := &User{Token: token, url: url, ca: ca, home: t.TempDir()}
	u.Kubeconfig = filepath.Join(u.home, "kubeconfig")
	expect.NoError(t, clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{name: {Server: url, CertificateAuthorityData: ca}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{name: {Token: token}},
		Contexts:       map[string]*clientcmdapi.Context{name: {Cluster: name, AuthInfo: name}},
		CurrentContext: name,
	}, u.Kubeconfig))
	return u
}

// Config is the kubeconfig's equivalent for client-go.
func (u *User) Config() *rest.Config {
	return &rest.Config{Host: u.url, BearerToken: u.Token, QPS: -1, TLSClientConfig: rest.TLSClientConfig{CAData: u.ca}}
}

// kubectl gets a home of its own, so that it neither reads nor writes the developer's.
func (u *User) kubectl(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "kubectl", args...)
	cmd.Env = append(os.Environ(), "HOME="+u.home, "KUBECONFIG="+u.Kubeconfig)
	return cmd
}

// Try runs kubectl and returns all that it printed.
func (u *User) Try(args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), Timeout)
	defer cancel()
	out, err := u.kubectl(ctx, args...).CombinedOutput()
	if err != nil {
		err = fmt.Errorf("kubectl %s: %w\n%s", strings.Join(args, " "), err, out)
	}
	return strings.TrimSpace(string(out)), err
}

// Run is Try for a command that must succeed.
func (u *User) Run(t *testing.T, args ...string) string {
	t.Helper()
	out, err := u.Try(args...)
	expect.NoError(t, err)
	return out
}

// Prints runs kubectl and compares its output, word for word.
func (u *User) Prints(t *testing.T, want string, args ...string) {
	t.Helper()
	if got := strings.Join(strings.Fields(u.Run(t, args...)), " "); got != want {
		t.Fatalf("kubectl %s:\n got %q\nwant %q", strings.Join(args, " "), got, want)
	}
}

// Fails runs kubectl and expects an error that mentions want.
func (u *User) Fails(t *testing.T, want string, args ...string) {
	t.Helper()
	if out, err := u.Try(args...); err == nil || !strings.Contains(out, want) {
		t.Fatalf("kubectl %s: got %q (%v), want a failure with %q", strings.Join(args, " "), out, err, want)
	}
}

// Background starts a kubectl that ends with t at the latest.
func (u *User) Background(t *testing.T, args ...string) *Process {
	t.Helper()
	return Spawn(t, u.kubectl(t.Context(), args...))
}
