package localkube

import (
	"crypto/rand"
	"crypto/sha256"
	"fmt"

	"k8s.io/client-go/rest"
)

// Identity is what clients know of a server. One that starts with another's takes over its clients.
type Identity struct {
	// URL is where it listens, on 127.0.0.1, and Token that of a member of system:masters.
	URL, Token string
	// Certificate and Key are what it serves with, as PEM.
	Certificate, Key []byte
}

// NewIdentity makes up a token and a certificate for a server at host:port.
func NewIdentity(address string) (*Identity, error) {
	certificate, key, err := selfSigned()
	if err != nil {
		return nil, err
	}
	return &Identity{URL: "https://" + address, Token: rand.Text(), Certificate: certificate, Key: key}, nil
}

// TokenOf returns the token of one of Config.Users.
func (i *Identity) TokenOf(user string) string {
	return fmt.Sprintf("%x", sha256.Sum256([]byte(i.Token+user)))
}

// RESTConfig returns the configuration of a client with every right and no rate limit.
func (i *Identity) RESTConfig() *rest.Config {
	return &rest.Config{Host: i.URL, BearerToken: i.Token, QPS: -1, TLSClientConfig: rest.TLSClientConfig{CAData: i.Certificate}}
}
