package standalone

import (
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"strings"
	"time"

	"k8s.io/apiserver/pkg/authentication/authenticatorfactory"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizerfactory"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/util/cert"

	"github.com/crowsnest/crowsnest/example/internal/live"
)

const headerPrefix = "Authorization: Bearer "

// Access is how the server's one user reaches it. The token and the certificate
// are kept across restarts, so that running clients can reconnect.
type Access struct {
	// URL is where the server listens, and Token is the user's bearer token.
	URL, Token string
	// Kubeconfig is the path of a kubeconfig, and HeaderFile that of a file for
	// curl's -H @FILE, which keeps the token out of process lists.
	Kubeconfig, HeaderFile string
	// CertFile and KeyFile are the paths of the self-signed serving certificate and its key.
	CertFile, KeyFile string
	// Page is the live page, whose key lasts as long as the token.
	Page *live.Page
}

// GrantAccess writes the files that a client needs to reach a server at addr.
func (d *Dir) GrantAccess(addr *net.TCPAddr) (*Access, error) {
	a := &Access{
		URL:        "https://" + addr.String(),
		Kubeconfig: d.file("kubeconfig"),
		HeaderFile: d.file("auth-header"),
		CertFile:   d.file("server.crt"),
		KeyFile:    d.file("server.key"),
	}
	if err := a.ensureCertificate(addr.IP); err != nil {
		return nil, fmt.Errorf("making the serving certificate: %w", err)
	}
	if err := a.ensureToken(); err != nil {
		return nil, fmt.Errorf("making the credential: %w", err)
	}
	if err := a.writeKubeconfig(); err != nil {
		return nil, fmt.Errorf("writing the kubeconfig: %w", err)
	}
	a.Page = live.New(a.URL, a.Token)
	return a, nil
}

// ApplyTo admits the holder of the token, as an administrator, and visitors of the live page.
func (a *Access) ApplyTo(config *genericapiserver.Config) error {
	admin := &user.DefaultInfo{Name: "admin", Groups: []string{user.SystemPrivilegedGroup, user.AllAuthenticated}}
	config.Authentication.Authenticator = authenticatorfactory.NewFromTokens(map[string]*user.DefaultInfo{a.Token: admin}, nil)
	config.Authorization.Authorizer = authorizerfactory.NewPrivilegedGroups(user.SystemPrivilegedGroup)
	return a.Page.Admit(config)
}

// ClientConfig is the kubeconfig's equivalent for clients in this process.
func (a *Access) ClientConfig() *rest.Config {
	return &rest.Config{Host: a.URL, BearerToken: a.Token, TLSClientConfig: rest.TLSClientConfig{CAFile: a.CertFile}}
}

func (a *Access) ensureCertificate(ip net.IP) error {
	const renewBefore = 30 * 24 * time.Hour
	old, err := tls.LoadX509KeyPair(a.CertFile, a.KeyFile)
	if err == nil && old.Leaf.VerifyHostname(ip.String()) == nil && time.Until(old.Leaf.NotAfter) > renewBefore {
		return nil
	}
	certPEM, keyPEM, err := cert.GenerateSelfSignedCertKey("localhost", []net.IP{ip}, nil)
	if err != nil {
		return err
	}
	return errors.Join(writePrivate(a.KeyFile, keyPEM), writePrivate(a.CertFile, certPEM))
}

func (a *Access) ensureToken() error {
	header, err := os.ReadFile(a.HeaderFile)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	token, found := strings.CutPrefix(strings.TrimSpace(string(header)), headerPrefix)
	if !found {
		token = rand.Text()
	}
	a.Token = token
	return writePrivate(a.HeaderFile, []byte(headerPrefix+token+"\n"))
}

func (a *Access) writeKubeconfig() error {
	const name = "crowsnest-example"
	ca, err := os.ReadFile(a.CertFile)
	if err != nil {
		return err
	}
	content, err := clientcmd.Write(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{name: {Server: a.URL, CertificateAuthorityData: ca}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{name: {Token: a.Token}},
		Contexts:       map[string]*clientcmdapi.Context{name: {Cluster: name, AuthInfo: name}},
		CurrentContext: name,
	})
	if err != nil {
		return err
	}
	return writePrivate(a.Kubeconfig, content)
}
