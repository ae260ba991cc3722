package testenv

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"k8s.io/apiserver/pkg/storage/storagebackend"

	"github.com/crowsnest/crowsnest/internal/embedetcd"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// Etcd is a cluster on loopback that never syncs to disk. Its methods that start or stop
// members are for one goroutine at a time.
type Etcd struct {
	Members []*Member
	// Client reaches every member directly, past any proxy.
	Client *clientv3.Client

	t                testing.TB
	size             int
	token            string
	certs            *certificates
	progressInterval time.Duration
	streamLimit      uint32
}

// EtcdOption changes how StartEtcd starts the cluster.
type EtcdOption func(*Etcd)

// WithMembers asks for n members in place of one.
func WithMembers(n int) EtcdOption { return func(e *Etcd) { e.size = n } }

// WithMutualTLS makes etcd serve TLS and refuse clients without a certificate from its CA.
func WithMutualTLS() EtcdOption { return func(e *Etcd) { e.certs = newCertificates(e.t) } }

// WithProgressInterval sets the period of etcd's unprompted progress notifications. An embedded etcd keeps
// that in a global variable, for all others in the process too, so the test has to be Delegated.
func WithProgressInterval(d time.Duration) EtcdOption {
	return func(e *Etcd) { e.progressInterval = d }
}

// WithStreamLimit makes each member allow n streams at once on a connection.
func WithStreamLimit(n uint32) EtcdOption { return func(e *Etcd) { e.streamLimit = n } }

// StartEtcd returns an empty cluster, at revision 1, that has a leader. kine starts with keys of its own.
func StartEtcd(t testing.TB, opts ...EtcdOption) *Etcd {
	t.Helper()
	SkipIfNotOnKine(t)
	e := &Etcd{t: t, size: 1, token: "first"}
	for _, opt := range opts {
		opt(e)
	}
	dir := t.TempDir()
	for i := range e.size {
		name := fmt.Sprintf("member%d", i)
		e.Members = append(e.Members, &Member{
			cluster:       e,
			name:          name,
			dir:           filepath.Join(dir, name),
			clientAddress: ReserveAddress(t),
			peerAddress:   ReserveAddress(t),
		})
	}
	t.Cleanup(e.Stop)
	e.Start()
	e.Client = e.dial(e.Endpoints()...)
	t.Cleanup(func() { _ = e.Client.Close() })
	return e
}

// Endpoints returns the client URL of each member.
func (e *Etcd) Endpoints() []string {
	var endpoints []string
	for _, m := range e.Members {
		endpoints = append(endpoints, m.Endpoint())
	}
	return endpoints
}

// Transport returns what a store needs to reach every member.
func (e *Etcd) Transport() storagebackend.TransportConfig {
	config := TransportTo(e.Endpoints()...)
	if e.certs != nil {
		config.TrustedCAFile, config.CertFile, config.KeyFile = e.certs.ca, e.certs.client.cert, e.certs.client.key
	}
	return config
}

// TransportTo returns the default transport for plain-text endpoints, such as several proxies.
func TransportTo(endpoints ...string) storagebackend.TransportConfig {
	config := storagebackend.NewDefaultConfig("", nil).Transport
	config.ServerList = endpoints
	return config
}

// Stop ends every member abruptly, open streams included, and keeps their data.
func (e *Etcd) Stop() {
	for _, m := range e.Members {
		m.Stop()
	}
}

// Start starts the stopped members on their old ports and waits until all of them serve reads.
func (e *Etcd) Start() {
	e.t.Helper()
	for _, m := range e.Members {
		m.launch()
	}
	for _, m := range e.Members {
		m.awaitServing()
	}
}

// Restart is Stop, then Start.
func (e *Etcd) Restart() {
	e.t.Helper()
	e.Stop()
	e.Start()
}

// Revision returns the cluster's current revision.
func (e *Etcd) Revision() int64 {
	e.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), Timeout)
	defer cancel()
	resp, err := e.Client.Get(ctx, "absent")
	expect.NoError(e.t, err)
	return resp.Header.Revision
}

// Leader waits until a running member leads, and returns it.
func (e *Etcd) Leader() *Member {
	e.t.Helper()
	var leader *Member
	Eventually(e.t, func() error {
		for _, m := range e.Members {
			if status, err := m.status(); err == nil && status.Leader == status.Header.MemberId {
				leader = m
				return nil
			}
		}
		return errors.New("etcd has no leader")
	})
	return leader
}

// MoveLeader hands leadership to another running member, and returns that member.
func (e *Etcd) MoveLeader() *Member {
	e.t.Helper()
	old := e.Leader()
	var next *Member
	Eventually(e.t, func() error {
		if next = e.Leader(); next != old {
			return nil
		}
		for _, m := range e.Members {
			status, err := m.status()
			if m == old || err != nil || status.Leader == 0 {
				continue
			}
			err = old.call(func(ctx context.Context, client *clientv3.Client) error {
				_, err := client.MoveLeader(ctx, status.Header.MemberId)
				return err
			})
			return errors.Join(fmt.Errorf("%s still leads", old.name), err)
		}
		return errors.New("no other member can lead")
	})
	return next
}

func (e *Etcd) initialCluster() string {
	var peers []string
	for _, m := range e.Members {
		peers = append(peers, m.name+"="+m.peerURL())
	}
	return strings.Join(peers, ",")
}

// timing returns raft's heartbeat and election timeout in milliseconds.
func (e *Etcd) timing() (heartbeat, election uint) {
	if e.size == 1 {
		return embedetcd.LoneTiming()
	}
	return 100, 1000
}

// reconnectQuickly keeps the harness's own connections from backing off across a restart.
var reconnectQuickly = grpc.WithConnectParams(grpc.ConnectParams{
	Backoff:           backoff.Config{BaseDelay: 10 * time.Millisecond, Multiplier: 1.5, MaxDelay: 100 * time.Millisecond},
	MinConnectTimeout: Timeout,
})

func (e *Etcd) clientConfig(endpoints ...string) clientv3.Config {
	config := clientv3.Config{Endpoints: endpoints, Logger: zap.NewNop(), DialOptions: []grpc.DialOption{reconnectQuickly}}
	if e.certs != nil {
		config.TLS = e.certs.tlsConfig(e.t, e.certs.root)
	}
	return config
}

func (e *Etcd) dial(endpoints ...string) *clientv3.Client {
	client, err := clientv3.New(e.clientConfig(endpoints...))
	expect.NoError(e.t, err)
	return client
}
