package embedetcd

import (
	"net/url"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/crowsnest/crowsnest/internal/expect"
)

// A watch that reads a previous value from a closed database crashes the process.
func TestKillEndsWatchesBeforeItClosesTheDatabase(t *testing.T) {
	var member atomic.Pointer[Member]
	outlived := make(chan bool, 1)
	slowToEnd := func(server any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handle grpc.StreamHandler) error {
		err := handle(server, stream)
		select {
		case <-member.Load().Server.StopNotify():
			outlived <- true
		case <-time.After(300 * time.Millisecond):
			outlived <- false
		}
		return err
	}
	config := NewConfig(t.TempDir(), url.URL{Scheme: "http", Host: "127.0.0.1:0"})
	config.TickMs, config.ElectionMs = LoneTiming()
	config.GRPCAdditionalServerOptions = []grpc.ServerOption{grpc.ChainStreamInterceptor(slowToEnd)}
	m, err := Start(config)
	expect.NoError(t, err)
	member.Store(m)
	expect.NoError(t, m.WaitReady(t.Context()))
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{m.Clients[0].Addr().String()}, Logger: zap.NewNop()})
	expect.NoError(t, err)
	defer func() { _ = client.Close() }()
	created := <-client.Watch(t.Context(), "key", clientv3.WithCreatedNotify())
	expect.Equal(t, "the watch is open", created.Created, true)

	m.Kill()
	expect.Equal(t, "the watch outlived the database", <-outlived, false)
}
