// Package embedetcd runs an etcd member in this process, for tests and benchmarks. Nothing that a server
// imports may depend on it, as it links all of etcd. Nor may the example's server, which users copy into their own modules.
package embedetcd

import (
	"context"
	"errors"
	"net/url"
	"sync"

	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"
	"google.golang.org/grpc"
)

// NewConfig describes a lone member that logs nothing, and listens only for gRPC clients at one URL.
func NewConfig(dir string, client url.URL) *embed.Config {
	config := embed.NewConfig()
	config.Dir = dir
	config.ListenClientUrls, config.AdvertiseClientUrls = []url.URL{client}, []url.URL{client}
	// A member needs a peer URL as part of its identity, even with no peers to listen for.
	config.ListenPeerUrls, config.AdvertisePeerUrls = nil, []url.URL{{Scheme: "unix", Path: "/unused"}}
	config.InitialCluster = config.InitialClusterFromName(config.Name)
	config.EnableGRPCGateway = false
	config.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.NewNop())
	return config
}

// LoneTiming returns raft's heartbeat and election timeout in milliseconds for a lone member. It waits
// out one election when it starts and can lose none, so they can be short.
func LoneTiming() (heartbeat, election uint) { return 10, 50 }

// Member is a running etcd, which either Close or Kill ends.
type Member struct {
	*embed.Etcd

	mu      sync.Mutex // guards servers
	servers []*grpc.Server
}

// Start returns once the member listens. It serves when its cluster has a leader.
func Start(config *embed.Config) (_ *Member, err error) {
	m := &Member{}
	// Kill must not close the database under a request: etcd would panic.
	config.GRPCAdditionalServerOptions = append(config.GRPCAdditionalServerOptions, grpc.WaitForHandlers(true))
	config.ServiceRegister = func(server *grpc.Server) {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.servers = append(m.servers, server)
	}
	if m.Etcd, err = embed.StartEtcd(config); err != nil {
		return nil, err
	}
	return m, nil
}

// WaitReady returns nil once the member serves. After an error, end it with Kill: Close would wait for it.
func (m *Member) WaitReady(ctx context.Context) error {
	select {
	case <-m.Server.ReadyNotify():
		return nil
	case <-m.Server.StopNotify():
		return errors.New("it stopped while starting")
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Kill ends the member at once, where Close gives open watches several seconds. Its data stays.
func (m *Member) Kill() {
	m.mu.Lock()
	for _, server := range m.servers {
		server.Stop()
	}
	m.mu.Unlock()
	m.Server.HardStop()
	m.Close()
}
