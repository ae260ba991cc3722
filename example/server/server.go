// Package server assembles and runs the example API server, for its command or
// inside another program, such as a test:
//
//	o := server.NewOptions()
//	o.DataDir = t.TempDir()
//	o.Recommended.SecureServing.BindPort = 0
//	o.Recommended.Etcd.StorageConfig.Transport.ServerList = endpoints // or none, to embed etcd
//	s, err := server.Start(ctx, o)
//	...
//	err = s.WaitReady(ctx)
//	client, err := dynamic.NewForConfig(s.ClientConfig())
//
// Cancel ctx to stop the server; Wait returns once it has stopped.
package server

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	genericapiserver "k8s.io/apiserver/pkg/server"
	genericoptions "k8s.io/apiserver/pkg/server/options"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/rest"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/example/internal/docking"
	"github.com/crowsnest/crowsnest/example/internal/standalone"
)

// Server is a running API server.
type Server struct {
	options *Options
	api     *genericapiserver.GenericAPIServer
	cache   *cacher.Cacher
	access  *standalone.Access // nil when aggregated
	held    []io.Closer        // released in reverse order, after the API server has stopped

	ready   chan struct{}
	stopped chan struct{}
	err     error // written before stopped is closed
}

// Start starts a server that runs until ctx ends. It does not wait for readiness.
func Start(ctx context.Context, o *Options) (*Server, error) {
	if err := o.validate(); err != nil {
		return nil, err
	}
	s := &Server{options: o, ready: make(chan struct{}), stopped: make(chan struct{})}
	if err := s.prepare(ctx); err != nil {
		if listener := o.Recommended.SecureServing.Listener; listener != nil {
			_ = listener.Close()
		}
		return nil, errors.Join(err, s.release())
	}
	go func() {
		defer close(s.stopped)
		s.err = errors.Join(s.run(ctx), s.release())
	}()
	return s, nil
}

// WaitReady returns nil once /readyz has passed and a standalone server has seeded its objects.
func (s *Server) WaitReady(ctx context.Context) error {
	select {
	case <-s.ready:
		return nil
	case <-s.stopped:
		return errors.Join(errors.New("the server has stopped"), s.err)
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Wait returns when the server has stopped, with nil if its context asked for that.
func (s *Server) Wait() error {
	<-s.stopped
	return s.err
}

// ClientConfig returns the configuration of a client with full rights. A
// standalone server's stays valid across restarts on the same directory and port.
func (s *Server) ClientConfig() *rest.Config {
	if s.access == nil {
		return rest.CopyConfig(s.api.LoopbackClientConfig)
	}
	return s.access.ClientConfig()
}

// Welcome returns commands to try on a standalone server, and nothing for an aggregated one.
func (s *Server) Welcome() string {
	if s.access == nil {
		return ""
	}
	return s.access.Welcome()
}

func (s *Server) prepare(ctx context.Context) (err error) {
	serving := s.options.Recommended.SecureServing
	switch {
	case !s.options.Aggregated:
		err = s.prepareStandalone(ctx)
	case serving.BindPort == 0: // which k8s.io/apiserver takes to mean "do not serve"
		err = listen(serving)
	}
	if err != nil {
		return err
	}
	s.api, s.cache, err = build(s.options, s.access)
	return err
}

// prepareStandalone replaces each thing that the options would ask a cluster for.
func (s *Server) prepareStandalone(ctx context.Context) error {
	r := s.options.Recommended
	r.CoreAPI, r.Authentication, r.Authorization, r.Admission = nil, nil, nil, nil
	r.Features.EnablePriorityAndFairness = false

	dir, err := standalone.OpenDir(s.options.DataDir)
	if err != nil {
		return err
	}
	s.held = append(s.held, dir)
	if err := listen(r.SecureServing); err != nil {
		return err
	}
	addr, ok := r.SecureServing.Listener.Addr().(*net.TCPAddr)
	if !ok || !addr.IP.IsLoopback() {
		return fmt.Errorf("a standalone server listens on loopback TCP only, not on %s", r.SecureServing.Listener.Addr())
	}
	if s.access, err = dir.GrantAccess(addr); err != nil {
		return err
	}
	r.SecureServing.ServerCert.CertKey = genericoptions.CertKey{CertFile: s.access.CertFile, KeyFile: s.access.KeyFile}

	if s.options.embedsEtcd() {
		etcd, err := dir.StartEtcd(ctx)
		if err != nil {
			return err
		}
		s.held = append(s.held, etcd)
		r.Etcd.StorageConfig.Transport.ServerList = []string{etcd.Endpoint}
	}
	return nil
}

func listen(serving *genericoptions.SecureServingOptionsWithLoopback) error {
	if serving.Listener != nil {
		return nil
	}
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: serving.BindAddress, Port: serving.BindPort})
	if err != nil {
		return fmt.Errorf("%w (--secure-port chooses another port; 0 picks a free one)", err)
	}
	serving.Listener = listener
	return nil
}

func (s *Server) run(parent context.Context) error {
	ctx, stop := context.WithCancel(parent)
	var (
		background    sync.WaitGroup
		backgroundErr error
	)
	// Not a post-start hook, where an error or an early Ctrl-C would be fatal to the process.
	background.Go(func() {
		err := s.becomeReady(ctx)
		if err == nil {
			err = docking.Run(ctx, s.cache, s.api.LoopbackClientConfig)
		}
		if err != nil && ctx.Err() == nil {
			backgroundErr = err
			stop()
		}
	})
	err := s.api.PrepareRun().RunWithContext(ctx)
	stop()
	background.Wait()
	return errors.Join(backgroundErr, err)
}

func (s *Server) becomeReady(ctx context.Context) error {
	client, err := discovery.NewDiscoveryClientForConfig(s.api.LoopbackClientConfig)
	if err != nil {
		return err
	}
	err = wait.PollUntilContextCancel(ctx, 100*time.Millisecond, false, func(ctx context.Context) (bool, error) {
		return client.RESTClient().Get().AbsPath("/readyz").Do(ctx).Error() == nil, nil
	})
	if err != nil {
		return err
	}
	if s.access != nil {
		if err := standalone.Seed(ctx, s.api.LoopbackClientConfig, s.options.Recommended.Etcd.StorageConfig); err != nil {
			return fmt.Errorf("seeding objects: %w", err)
		}
	}
	close(s.ready)
	return nil
}

func (s *Server) release() error {
	var errs []error
	for _, held := range slices.Backward(s.held) {
		errs = append(errs, held.Close())
	}
	return errors.Join(errs...)
}
