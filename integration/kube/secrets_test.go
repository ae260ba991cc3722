//go:build kube

package kube

import (
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv/program"
	"github.com/crowsnest/crowsnest/internal/expect"
)

const oldKey, newKey = "old", "new"

// keyring is the path of an encryption configuration for Secrets.
type keyring string

func newKeyring(t *testing.T, keys ...string) keyring {
	k := keyring(filepath.Join(t.TempDir(), "encryption.json"))
	k.set(t, keys...)
	return k
}

func (k keyring) flags() []string {
	return []string{"--encryption-provider-config=" + string(k), "--encryption-provider-config-automatic-reload"}
}

// set replaces the file in one step. The first key encrypts.
func (k keyring) set(t *testing.T, keys ...string) {
	var entries []string
	for _, name := range keys {
		secret := sha256.Sum256([]byte(name))
		entries = append(entries, fmt.Sprintf(`{"name": %q, "secret": %q}`, name, base64.StdEncoding.EncodeToString(secret[:])))
	}
	expect.NoError(t, os.Rename(program.WriteFile(t, `{"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration",
		"resources": [{"resources": ["secrets"], "providers": [{"aesgcm": {"keys": [`+strings.Join(entries, ",")+`]}}]}]}`), string(k)))
}

// strayKey is where etcd holds the Secret that the rotation will seem to have missed.
const strayKey = "/registry/secrets/default/stray"

// storeSecrets returns a pair for the namespace that has all the Secrets but a stray one.
func storeSecrets(t *testing.T, p pair) pair {
	p = p.in(t, "secrets")
	p.run(t, "create", "secret", "generic", "cargo", "--from-literal=word=nutmeg")
	p.run(t, "create", "secret", "generic", "route", "--from-literal=word=westward")
	p.run(t, "create", "secret", "generic", "stray", "--from-literal=word=overboard", "--namespace=default")
	for _, s := range p.servers() {
		expectEncrypted(t, s, oldKey)
	}
	expectReadable(t, p)
	return p
}

func expectReadable(t *testing.T, p pair) {
	t.Helper()
	p.prints(t, "nutmeg westward", "get", "secrets", "--output=go-template={{range .items}}{{.data.word | base64decode}} {{end}}")
}

// testKeyRotation starts with the new key added to the keyring. It rewrites every Secret, drops the
// old key and restarts, with one Secret put back as if the rewrite had missed it.
func testKeyRotation(t *testing.T, p pair, keys keyring) {
	missed, rewritten := map[*server]string{}, map[*server]string{}
	for _, s := range p.servers() {
		missed[s] = s.stored(t, strayKey)
		program.Eventually(t, func() error {
			if !strings.Contains(string(s.get(t, "/metrics")), "apiserver_encryption_config_controller_automatic_reloads_total{") {
				return errors.New("the keys have not been reloaded")
			}
			return nil
		})
		// These updates change nothing, and a cache holds the very same objects. They must reach etcd even so.
		s.admin.Run(t, "replace", "--validate=false", "-f", program.WriteFile(t, s.admin.Run(t, "get", "secrets", "--all-namespaces", "--output=json")))
		expectEncrypted(t, s, newKey)
		rewritten[s] = s.stored(t, strayKey)
	}
	expectReadable(t, p)
	before := p.run(t, "get", "secrets", "--all-namespaces", "--output=yaml")

	keys.set(t, newKey)
	for _, s := range p.servers() {
		s.stop(t)
		s.etcd.Put(strayKey, missed[s])
		s.launch(t)
		expectOnlySecretsUnsynced(t, s)
		if s.storage == crowsnest {
			expectContained(t, s)
		}
		s.etcd.Put(strayKey, rewritten[s])
		expect.NoError(t, s.AwaitReady(patience(t)))
	}
	expectReadable(t, p)
	expect.Equal(t, "the Secrets after the restart", p.run(t, "get", "secrets", "--all-namespaces", "--output=yaml"), before)
}

// expectOnlySecretsUnsynced waits until the server's own informer of Secrets is the last that has not synced.
func expectOnlySecretsUnsynced(t *testing.T, s *server) {
	program.Eventually(t, func() error {
		if _, err := s.Get(t.Context(), "/readyz/informer-sync"); err == nil || !strings.Contains(err.Error(), "[*v1.Secret]") {
			return fmt.Errorf("the informers of %s: %w", s.storage, err)
		}
		return nil
	})
	s.admin.Fails(t, "[-]informer-sync failed", "get", "--raw=/readyz")
}

// expectContained checks that the stray Secret is named, and fails only what covers it.
func expectContained(t *testing.T, s *server) {
	_, err := s.Await(patience(t), "/readyz?exclude=informer-sync")
	expect.NoError(t, err)
	s.admin.Prints(t, "cargo route", "get", "secrets", "--namespace=secrets", names)
	s.admin.Fails(t, "default/stray", "get", "secrets", "--all-namespaces")
	if !slices.ContainsFunc(s.status(t).Resources, func(r cacher.ResourceStatus) bool {
		return len(r.UnreadableKeys) == 1 && strings.HasSuffix(strayKey, r.UnreadableKeys[0])
	}) {
		t.Error("the status view does not name the unreadable Secret")
	}
}

func (s *server) stored(t *testing.T, key string) string {
	t.Helper()
	response, err := s.etcd.Client.Get(patience(t), key)
	expect.NoError(t, err)
	if len(response.Kvs) == 0 {
		t.Fatalf("%s has not stored %s", s.storage, key)
	}
	return string(response.Kvs[0].Value)
}

func expectEncrypted(t *testing.T, s *server, with string) {
	t.Helper()
	for _, key := range []string{"/registry/secrets/secrets/cargo", "/registry/secrets/secrets/route", strayKey} {
		if value := s.stored(t, key); !strings.HasPrefix(value, "k8s:enc:aesgcm:v1:"+with+":") {
			t.Fatalf("%s has stored %s as %.30q, not under the %s key", s.storage, key, value, with)
		}
	}
}
