package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/example/internal/standalone"
	"github.com/crowsnest/crowsnest/integration/localkube"
	"github.com/crowsnest/crowsnest/integration/ports"
)

// run serves until ctx ends or the server exits.
func run(ctx context.Context, o options, serverFlags []string, out io.Writer) (err error) {
	release := func(held io.Closer) { err = errors.Join(err, held.Close()) }

	self, _ := os.Executable() // without it there are other places to look
	binary, err := findServer(o.binary, self)
	if err != nil {
		return err
	}
	dir, err := standalone.OpenDir(o.dataDir)
	if err != nil {
		return err
	}
	defer release(dir)
	if o.port == 0 { // The server would take this to mean no port at all.
		reserved, err := ports.Reserve()
		if err != nil {
			return err
		}
		defer release(reserved)
		o.port = reserved.Address.Port
	}
	address, err := ports.Probe(o.port)
	if err != nil {
		return fmt.Errorf("%w (--secure-port chooses another port; 0 picks a free one)", err)
	}
	access, err := dir.GrantAccess(address)
	if err != nil {
		return err
	}
	identity, err := identityOf(access)
	if err != nil {
		return err
	}
	log, err := os.Create(filepath.Join(o.dataDir, "server.log"))
	if err != nil {
		return err
	}
	defer release(log)
	etcd, err := dir.StartEtcd(ctx)
	if err != nil {
		return err
	}
	defer release(etcd)

	_, _ = fmt.Fprintf(out, "Starting %s, which logs to %s.\n", binary, log.Name())
	server, err := localkube.Start(ctx, localkube.Config{
		Binary: binary, Etcd: etcd.Endpoint, Crowsnest: true, Identity: identity, Log: log,
		Dir: filepath.Join(o.dataDir, "credentials"),
		Flags: append([]string{
			// No controller manager is there to create the accounts that this plugin demands of Pods.
			"--disable-admission-plugins=ServiceAccount",
		}, serverFlags...),
	})
	if err != nil {
		return fmt.Errorf("%w; see %s", err, log.Name())
	}
	_, _ = io.WriteString(out, welcome(access))
	select {
	case <-ctx.Done():
	case <-server.Exited():
	}
	if err := server.Stop(); err != nil {
		return fmt.Errorf("the server ended with %w; see %s", err, log.Name())
	}
	return nil
}

func identityOf(access *standalone.Access) (*localkube.Identity, error) {
	certificate, certificateErr := os.ReadFile(access.CertFile)
	key, keyErr := os.ReadFile(access.KeyFile)
	return &localkube.Identity{URL: access.URL, Token: access.Token, Certificate: certificate, Key: key}, errors.Join(certificateErr, keyErr)
}

func welcome(access *standalone.Access) string {
	return fmt.Sprintf(`
Serving on %[1]s. Press Ctrl-C to stop. There is no node, scheduler or controller, so Pods stay Pending.

Watch Pods:

  %[2]s get pods --watch

Create one from another terminal, and see the state of the caches:

  %[2]s run tern --image=example.com/tern
  %[3]s

`, access.URL, access.Kubectl(), access.Curl(cacher.StatusPath))
}
