package testenv

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"

	"github.com/crowsnest/crowsnest/internal/expect"
)

// certificates names the PEM files of a throwaway CA and of the parties that it vouches for.
// With authentication on, etcd takes a certificate's name for that of a user.
type certificates struct {
	ca                   string
	server, client, root keyPair
}

type keyPair struct{ cert, key string }

func newCertificates(t testing.TB) *certificates {
	t.Helper()
	dir := t.TempDir()
	write := func(name, kind string, der []byte) string {
		path := filepath.Join(dir, name)
		expect.NoError(t, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
		return path
	}
	var ca *x509.Certificate
	var caKey *ecdsa.PrivateKey
	// The first certificate issued signs itself and the rest.
	issue := func(name string, cert *x509.Certificate) keyPair {
		key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
		expect.NoError(t, err)
		cert.Subject = pkix.Name{CommonName: name}
		cert.NotBefore, cert.NotAfter = time.Now().Add(-time.Hour), time.Now().Add(24*time.Hour)
		if ca == nil {
			ca, caKey = cert, key
		}
		certDER, err := x509.CreateCertificate(rand.Reader, cert, ca, key.Public(), caKey)
		expect.NoError(t, err)
		keyDER, err := x509.MarshalPKCS8PrivateKey(key)
		expect.NoError(t, err)
		return keyPair{cert: write(name+".crt", "CERTIFICATE", certDER), key: write(name+".key", "PRIVATE KEY", keyDER)}
	}
	return &certificates{
		ca: issue("ca", &x509.Certificate{IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign}).cert,
		server: issue("server", &x509.Certificate{
			IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
			ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
		}),
		client: issue(clientUser, &x509.Certificate{ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}),
		root:   issue(rootUser, &x509.Certificate{ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}),
	}
}

// tlsConfig returns what a client needs to present a certificate.
func (c *certificates) tlsConfig(t testing.TB, as keyPair) *tls.Config {
	t.Helper()
	config, err := transport.TLSInfo{TrustedCAFile: c.ca, CertFile: as.cert, KeyFile: as.key}.ClientConfig()
	expect.NoError(t, err)
	return config
}
