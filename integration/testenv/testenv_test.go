package testenv

import (
	"context"
	"crypto/tls"
	"errors"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/apis/example"

	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestMain(m *testing.M) { Main(m) }

func put(t *testing.T, e *Etcd, key, value string) *pb.ResponseHeader {
	t.Helper()
	resp, err := e.Client.Put(t.Context(), key, value)
	expect.NoError(t, err)
	return resp.Header
}

func TestClusterKeepsItsDataThroughFaults(t *testing.T) {
	t.Parallel()
	e := StartEtcd(t, WithMembers(3))
	want := put(t, e, "a", "1").Revision
	if old := e.Leader(); e.MoveLeader() == old {
		t.Error("the leader did not move")
	}
	e.Members[0].Stop()
	e.Members[0].Start()
	e.Restart()
	if got := e.Revision(); got != want {
		t.Errorf("revision %d after the restarts, want %d", got, want)
	}
}

func TestRestore(t *testing.T) {
	t.Parallel()
	e := StartEtcd(t)
	saved := put(t, e, "a", "1")
	backup := e.Backup()
	for _, opts := range []RestoreOptions{{}, {BumpRevision: 1000}, {NewClusterID: true}} {
		put(t, e, "a", "2")
		e.Restore(backup, opts)
		got, err := e.Client.Get(t.Context(), "a")
		expect.NoError(t, err)
		if string(got.Kvs[0].Value) != "1" || got.Header.Revision != saved.Revision+int64(opts.BumpRevision) ||
			(got.Header.ClusterId != saved.ClusterId) != opts.NewClusterID {
			t.Errorf("restored %v with %+v and got %v", saved, opts, got)
		}
	}
}

func TestStockStoreOverMutualTLS(t *testing.T) {
	t.Parallel()
	e := StartEtcd(t, WithMutualTLS())
	store := OpenStock(t, Pods(e.Transport()))
	pod := &example.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "a"}}
	key, err := store.Resource.Key(pod)
	expect.NoError(t, err)
	expect.NoError(t, store.Create(t.Context(), key, pod, nil, 0))
	got, err := e.Client.Get(t.Context(), "/registry/pods/ns/a")
	expect.NoError(t, err)
	if got.Count != 1 {
		t.Errorf("etcd has nothing under %s", key)
	}

	anonymous := &tls.Config{RootCAs: e.clientConfig().TLS.RootCAs}
	conn, err := tls.Dial("tcp", e.Members[0].clientAddress, anonymous)
	if err == nil {
		defer func() { _ = conn.Close() }()
		expect.NoError(t, conn.SetDeadline(time.Now().Add(Timeout)))
		_, err = conn.Read(make([]byte, 1))
	}
	if err == nil || !strings.Contains(err.Error(), "certificate required") {
		t.Errorf("a client without a certificate got %v", err)
	}
}

func TestProxy(t *testing.T) {
	t.Parallel()
	e := StartEtcd(t)
	p := StartProxy(t, e.Members[0])
	client := e.dial(p.Endpoint())
	defer func() { _ = client.Close() }()
	ctx, cancel := context.WithTimeout(t.Context(), Timeout)
	defer cancel()

	stream, err := pb.NewWatchClient(client.ActiveConnection()).Watch(ctx)
	expect.NoError(t, err)
	expect.NoError(t, stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: &pb.WatchCreateRequest{Key: []byte("a")}}}))
	expectRevision := func(want int64) {
		t.Helper()
		got, err := stream.Recv()
		expect.NoError(t, err)
		if got.Header.Revision != want {
			t.Fatalf("got %v, want a response at revision %d", got, want)
		}
	}
	expectRevision(1)

	release := p.HoldWatches()
	held := put(t, e, "a", "held").Revision
	p.InjectWatch("a", &pb.WatchResponse{Header: &pb.ResponseHeader{Revision: 77}})
	expectRevision(77)
	release()
	expectRevision(held)

	p.FilterWatches(func(_ string, r *pb.WatchResponse) []*pb.WatchResponse {
		if string(r.Events[0].Kv.Value) == "dropped" {
			return nil
		}
		return []*pb.WatchResponse{r}
	})
	dropped := put(t, e, "a", "dropped").Revision
	put(t, e, "a", "passed")
	expectRevision(dropped + 1)

	p.CutWatches()
	if _, err := stream.Recv(); status.Code(err) != codes.Unavailable {
		t.Errorf("a cut stream gave %v", err)
	}

	_, err = client.Get(ctx, "a", clientv3.WithPrefix())
	expect.NoError(t, err)
	p.CapMessageSize(8)
	if _, err := client.Get(ctx, "a"); status.Code(err) != codes.ResourceExhausted {
		t.Errorf("an oversized response gave %v", err)
	}
	want := Counts{Connections: 1, Dials: 1, Messages: 3, Gets: 1, Scans: 1, PeakScans: 1, WatchesCreated: 1, Oversized: 1}
	if got := p.Counts(); got != want {
		t.Errorf("counted %+v, want %+v", got, want)
	}
}

func TestStreamLimits(t *testing.T) {
	const limit = 3
	for name, start := range map[string]func(*testing.T) (*Etcd, string){
		"etcd": func(t *testing.T) (*Etcd, string) {
			e := StartEtcd(t, WithStreamLimit(limit))
			return e, e.Members[0].Endpoint()
		},
		"proxy": func(t *testing.T) (*Etcd, string) {
			e := StartEtcd(t)
			p := StartProxy(t, e.Members[0])
			p.LimitStreams(limit)
			return e, p.Endpoint()
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			e, endpoint := start(t)
			client := e.dial(endpoint)
			defer func() { _ = client.Close() }()
			open := func(patience time.Duration) error {
				ctx, cancel := context.WithTimeout(t.Context(), patience)
				t.Cleanup(cancel)
				_, err := pb.NewWatchClient(client.ActiveConnection()).Watch(ctx, grpc.WaitForReady(true))
				return err
			}
			for range limit {
				expect.NoError(t, open(Timeout))
			}
			expect.Equal(t, "the answer to one stream more", status.Code(open(200*time.Millisecond)), codes.DeadlineExceeded)
		})
	}
}

func TestRestrictedUser(t *testing.T) {
	t.Parallel()
	e := StartEtcd(t, WithMutualTLS())
	e.RestrictTo("/mine/")
	plain := clientv3.Config{Endpoints: []string{StartProxy(t, e.Members[0]).Endpoint()}, Logger: zap.NewNop()}
	client, err := clientv3.New(plain)
	expect.NoError(t, err)
	defer func() { _ = client.Close() }()

	put(t, e, "/theirs/a", "")
	_, err = client.Put(t.Context(), "/mine/a", "")
	expect.NoError(t, err)
	if _, err := client.Get(t.Context(), "/theirs/a"); !errors.Is(err, rpctypes.ErrPermissionDenied) {
		t.Errorf("a read outside the prefix gave %v", err)
	}
}
