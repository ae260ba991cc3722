package testenv

import (
	"context"
	"fmt"
	"net/url"
	"os"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/crowsnest/crowsnest/internal/embedetcd"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// Member is one server of an Etcd.
type Member struct {
	cluster                    *Etcd
	name, dir                  string
	clientAddress, peerAddress string

	stop     func()            // nil while the member is stopped
	embedded *embedetcd.Member // nil also when the member is an external process
}

// Endpoint returns the member's client URL, which stays the same across restarts.
func (m *Member) Endpoint() string {
	if m.cluster.certs != nil {
		return "https://" + m.clientAddress
	}
	return "http://" + m.clientAddress
}

// Stop ends the member abruptly, if it runs, and keeps its data.
func (m *Member) Stop() {
	if m.stop != nil {
		m.stop()
		m.stop, m.embedded = nil, nil
	}
}

// Start starts the member, if it is stopped, and waits until it serves reads. That takes a
// quorum: use Etcd.Start to start several.
func (m *Member) Start() {
	m.cluster.t.Helper()
	m.launch()
	m.awaitServing()
}

// Isolate cuts the member off from its peers, while clients can still reach it.
// Every member must be embedded and running.
func (m *Member) Isolate() (rejoin func()) {
	m.cluster.t.Helper()
	var mends []func()
	for _, peer := range m.cluster.Members {
		if peer.embedded == nil {
			m.cluster.t.Fatalf("cannot isolate a member: %s is stopped or not embedded", peer.name)
		}
	}
	for _, peer := range m.cluster.Members {
		if peer == m {
			continue
		}
		a, b := m.embedded.Server, peer.embedded.Server
		a.CutPeer(b.MemberID())
		b.CutPeer(a.MemberID())
		mends = append(mends, func() {
			a.MendPeer(b.MemberID())
			b.MendPeer(a.MemberID())
		})
	}
	return func() {
		for _, mend := range mends {
			mend()
		}
	}
}

func (m *Member) peerURL() string { return "http://" + m.peerAddress }

func (m *Member) launch() {
	m.cluster.t.Helper()
	if m.stop != nil {
		return
	}
	switch {
	case OnKine():
		m.launchKine(os.Getenv(kineBinaryEnv))
	case os.Getenv(etcdBinaryEnv) != "":
		m.launchExternal(os.Getenv(etcdBinaryEnv))
	default:
		m.launchEmbedded()
	}
}

func (m *Member) launchEmbedded() {
	e := m.cluster
	e.t.Helper()
	if e.progressInterval > 0 && os.Getenv(ownProcessEnv) == "" {
		e.t.Fatal("WithProgressInterval would change the etcd of other tests: call Delegated first")
	}
	client, err := url.Parse(m.Endpoint())
	expect.NoError(e.t, err)
	peer := url.URL{Scheme: "http", Host: m.peerAddress}

	config := embedetcd.NewConfig(m.dir, *client)
	config.Name = m.name
	config.ListenPeerUrls, config.AdvertisePeerUrls = []url.URL{peer}, []url.URL{peer}
	config.InitialCluster, config.InitialClusterToken = e.initialCluster(), e.token
	config.TickMs, config.ElectionMs = e.timing()
	config.UnsafeNoFsync = true
	config.WatchProgressNotifyInterval = e.progressInterval
	if e.streamLimit > 0 {
		config.MaxConcurrentStreams = e.streamLimit
	}
	if os.Getenv(logsEnv) != "" {
		config.ZapLoggerBuilder, config.LogLevel = nil, "warn"
	}
	if e.certs != nil {
		config.ClientTLSInfo = transport.TLSInfo{
			TrustedCAFile: e.certs.ca, CertFile: e.certs.server.cert, KeyFile: e.certs.server.key, ClientCertAuth: true,
		}
	}

	m.embedded = bind(e.t, func() (*embedetcd.Member, error) { return embedetcd.Start(config) })
	m.stop = m.embedded.Kill
}

func (m *Member) awaitServing() {
	m.cluster.t.Helper()
	Eventually(m.cluster.t, func() error {
		return m.call(func(ctx context.Context, client *clientv3.Client) error {
			_, err := client.Get(ctx, "absent")
			return err
		})
	})
}

func (m *Member) status() (status *clientv3.StatusResponse, err error) {
	err = m.call(func(ctx context.Context, client *clientv3.Client) error {
		status, err = client.Status(ctx, m.Endpoint())
		return err
	})
	return status, err
}

// call makes one attempt at a request to this member alone.
func (m *Member) call(request func(context.Context, *clientv3.Client) error) error {
	if m.stop == nil {
		return fmt.Errorf("%s is stopped", m.name)
	}
	client := m.cluster.dial(m.Endpoint())
	defer func() { _ = client.Close() }()
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	if err := request(ctx, client); err != nil {
		return fmt.Errorf("%s: %w", m.name, err)
	}
	return nil
}
