package cachertest

import (
	"context"
	"fmt"
	"net/url"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	k8setcd "k8s.io/apiserver/pkg/storage/etcd3"

	"github.com/crowsnest/crowsnest/internal/embedetcd"
)

// etcd is a lone member on a free loopback port, which never syncs to disk.
type etcd struct {
	member   *embedetcd.Member
	endpoint string
	// announcements is the version of the key under which compactions are announced.
	announcements int64
}

func startEtcd(dir string, intercept grpc.StreamServerInterceptor) (*etcd, error) {
	config := embedetcd.NewConfig(dir, url.URL{Scheme: "http", Host: "127.0.0.1:0"})
	config.TickMs, config.ElectionMs = embedetcd.LoneTiming()
	config.UnsafeNoFsync = true
	config.GRPCAdditionalServerOptions = []grpc.ServerOption{grpc.ChainStreamInterceptor(intercept)}
	member, err := embedetcd.Start(config)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	if err := member.WaitReady(ctx); err != nil {
		member.Kill()
		return nil, err
	}
	return &etcd{member: member, endpoint: "http://" + member.Clients[0].Addr().String()}, nil
}

func (e *etcd) stop() { e.member.Kill() }

func (e *etcd) revision() int64 { return e.member.Server.KV().Rev() }

// compact takes an API server's step of compaction, and returns the oldest revision that is left. Announcing
// the compaction is a write, so there is a revision after the present one to keep.
func (e *etcd) compact(ctx context.Context) (int64, error) {
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{e.endpoint}, Logger: zap.NewNop()})
	if err != nil {
		return 0, err
	}
	defer func() { _ = client.Close() }()
	for {
		// If another has announced a compaction meanwhile, the step only learns of that.
		oldest := e.revision() + 1
		version, _, compacted, err := k8setcd.Compact(ctx, client, e.announcements, oldest)
		if err != nil {
			return 0, fmt.Errorf("compacting etcd: %w", err)
		}
		if e.announcements = version; compacted >= oldest {
			return compacted, nil
		}
	}
}
