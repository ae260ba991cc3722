package conn

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	grpcprom "github.com/grpc-ecosystem/go-grpc-middleware/providers/prometheus"
	"github.com/prometheus/client_golang/prometheus"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"go.opentelemetry.io/contrib/instrumentation/google.golang.org/grpc/otelgrpc"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"
	"k8s.io/apiserver/pkg/server/egressselector"
	k8setcd "k8s.io/apiserver/pkg/storage/etcd3"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	_ "k8s.io/apiserver/pkg/storage/storagebackend/factory"
	"k8s.io/component-base/metrics/legacyregistry"
	"k8s.io/component-base/tracing"
)

const (
	dialTimeout      = 20 * time.Second
	keepaliveTime    = 30 * time.Second
	keepaliveTimeout = 10 * time.Second
	// gRPC's own ceiling of two minutes would outlast most etcd restarts.
	maxReconnectDelay = 2 * time.Second
	// extraClientIdle is how long a further connection stays open without streams.
	extraClientIdle = time.Minute

	// Fixed flow-control windows spare the ping that gRPC otherwise sends on each response to size
	// them. A stream's window is also the most that it buffers for a reader who has stopped.
	streamWindow     = 2 << 20
	connectionWindow = 16 << 20
)

// Client is a connection to each member, and the further ones that its streams need.
type Client struct {
	*kubernetes.Client
	streams *streamRouter
}

func (c Client) close() {
	c.streams.close()
	_ = c.Close()
}

// dial returns a client once it has reached at least one member.
func dial(t storagebackend.TransportConfig, timeout time.Duration, limit *streamLimit, dialect *dialectState) (Client, error) {
	config, err := clientConfig(t, limit)
	if err != nil {
		return Client{}, err
	}
	c := Client{streams: newStreamRouter(limit, func() (*clientv3.Client, error) {
		return clientv3.New(withOptions(config, grpc.WithIdleTimeout(extraClientIdle)))
	})}
	// A stream passes these and then opens directly on the connection chosen for it, so it is counted once.
	c.Client, err = kubernetes.New(withOptions(config,
		grpc.WithChainUnaryInterceptor(limitCalls(timeout), dialect.recognizeKine, grpcMetrics().UnaryClientInterceptor()),
		grpc.WithChainStreamInterceptor(grpcMetrics().StreamClientInterceptor(), c.streams.intercept)))
	if err == nil {
		if err = awaitConnection(c.ActiveConnection()); err != nil {
			c.close()
		}
	}
	if err != nil {
		return Client{}, fmt.Errorf("connecting to etcd at %v: %w", t.ServerList, err)
	}
	c.KV = k8setcd.NewETCDLatencyTracker(c.KV)
	return c, nil
}

func withOptions(config clientv3.Config, options ...grpc.DialOption) clientv3.Config {
	config.DialOptions = slices.Concat(config.DialOptions, options)
	return config
}

func clientConfig(t storagebackend.TransportConfig, limit *streamLimit) (config clientv3.Config, err error) {
	config = clientv3.Config{
		Endpoints:            t.ServerList,
		DialTimeout:          dialTimeout,
		DialKeepAliveTime:    keepaliveTime,
		DialKeepAliveTimeout: keepaliveTimeout,
		// Failures reach the caller, who logs them with the resource they concern.
		Logger: zap.NewNop(),
	}
	if t.CertFile != "" || t.KeyFile != "" || t.TrustedCAFile != "" {
		files := transport.TLSInfo{CertFile: t.CertFile, KeyFile: t.KeyFile, TrustedCAFile: t.TrustedCAFile}
		if config.TLS, err = files.ClientConfig(); err != nil {
			return config, fmt.Errorf("loading etcd's TLS files: %w", err)
		}
	}
	security := insecure.NewCredentials()
	if usesTLS(t.ServerList[0], config.TLS != nil) {
		security = credentials.NewTLS(config.TLS)
	}
	config.DialOptions, err = dialOptions(t)
	return withOptions(config, grpc.WithTransportCredentials(limitReader{security, limit})), err
}

// usesTLS must agree with etcd's client, which decides by the first endpoint for all.
func usesTLS(endpoint string, hasFiles bool) bool {
	switch scheme, _, _ := strings.Cut(strings.ToLower(endpoint), ":"); scheme {
	case "https", "unixs":
		return true
	case "http":
		return false
	}
	return hasFiles
}

func dialOptions(t storagebackend.TransportConfig) ([]grpc.DialOption, error) {
	reconnect := backoff.DefaultConfig
	reconnect.BaseDelay, reconnect.MaxDelay = 100*time.Millisecond, maxReconnectDelay
	options := []grpc.DialOption{
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: dialTimeout}),
		grpc.WithStaticStreamWindowSize(streamWindow),
		grpc.WithStaticConnWindowSize(connectionWindow),
		grpc.WithDefaultCallOptions(codecOptions(encoding.GetCodecV2(proto.Name))...),
	}
	if t.TracerProvider != nil {
		options = append(options, grpc.WithStatsHandler(otelgrpc.NewClientHandler(
			otelgrpc.WithTracerProvider(t.TracerProvider),
			otelgrpc.WithPropagators(tracing.Propagators()),
			otelgrpc.WithMessageEvents(otelgrpc.SentEvents, otelgrpc.ReceivedEvents),
		)))
	}
	if t.EgressLookup == nil {
		return options, nil
	}
	egress, err := t.EgressLookup(egressselector.Etcd.AsNetworkContext())
	if err != nil {
		return nil, fmt.Errorf("looking up the egress dialer for etcd: %w", err)
	}
	if egress != nil {
		options = append(options, grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
			if u, err := url.Parse(address); err == nil && u.Host != "" {
				address = u.Host
			}
			return egress(ctx, "tcp", address)
		}))
	}
	return options, nil
}

func awaitConnection(conn *grpc.ClientConn) error {
	ctx, cancel := context.WithTimeout(context.Background(), dialTimeout)
	defer cancel()
	for state := conn.GetState(); state != connectivity.Ready; state = conn.GetState() {
		conn.Connect()
		if !conn.WaitForStateChange(ctx, state) {
			return fmt.Errorf("no member answered within %v (connection state %v)", dialTimeout, state)
		}
	}
	return nil
}

// grpcMetrics returns the collector behind the grpc_client_* series. Upstream registers one and
// keeps it private; the registry hands it over when offered its twin.
var grpcMetrics = sync.OnceValue(func() *grpcprom.ClientMetrics {
	duplicate := grpcprom.NewClientMetrics()
	if taken, ok := errors.AsType[prometheus.AlreadyRegisteredError](legacyregistry.Registerer().Register(duplicate)); ok {
		if registered, ok := taken.ExistingCollector.(*grpcprom.ClientMetrics); ok {
			return registered
		}
	}
	return duplicate
})
