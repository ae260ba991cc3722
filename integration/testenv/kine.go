package testenv

import (
	"context"
	"debug/buildinfo"
	"os"
	"path/filepath"
	"testing"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	utilversion "k8s.io/apimachinery/pkg/util/version"

	"github.com/crowsnest/crowsnest/internal/expect"
)

// OnKine reports whether StartEtcd starts kine in etcd's place. Its members are then nodes that
// share one SQLite file.
func OnKine() bool { return os.Getenv(kineBinaryEnv) != "" }

// OnOldKine reports whether that kine is older than the releases that are supported.
func OnOldKine(t testing.TB) bool {
	t.Helper()
	if !OnKine() {
		return false
	}
	// Built as a module, kine does not know its own version.
	info, err := buildinfo.ReadFile(os.Getenv(kineBinaryEnv))
	expect.NoError(t, err)
	v, err := utilversion.ParseGeneric(info.Main.Version)
	expect.NoError(t, err)
	return v.LessThan(utilversion.MustParseGeneric("0.16.5")) || v.EqualTo(utilversion.MustParseGeneric("0.17.0"))
}

func (m *Member) launchKine(binary string) {
	m.cluster.t.Helper()
	// A path turns kine's default parameters off, so these repeat the ones that concern locking.
	const parameters = "?_journal_mode=WAL&_busy_timeout=30000&_txlock=immediate&_synchronous=OFF"
	args := []string{
		"--listen-address=" + m.clientAddress,
		"--endpoint=sqlite://" + filepath.Join(filepath.Dir(m.dir), "kine.db") + parameters,
		"--metrics-bind-address=0",
		// By default the last 1,000 revisions outlive any compaction.
		"--compact-min-retain=0",
	}
	if interval := m.cluster.progressInterval; interval > 0 {
		args = append(args, "--watch-progress-notify-interval="+interval.String())
	}
	m.run(binary, args)
	// Nodes that start together race to create the schema.
	m.awaitServing()
}

// putOnKine writes as an API server does. kine's own Put can lose to a concurrent write and report success.
func (e *Etcd) putOnKine(ctx context.Context, put clientv3.Op) (int64, error) {
	key := string(put.KeyBytes())
	for current := (&mvccpb.KeyValue{}); ; {
		unchanged := clientv3.Compare(clientv3.ModRevision(key), "=", current.ModRevision)
		if key == CompactKey {
			unchanged = clientv3.Compare(clientv3.Version(key), "=", current.Version)
		}
		response, err := e.Client.Txn(ctx).If(unchanged).Then(put).Else(clientv3.OpGet(key)).Commit()
		if err != nil {
			return 0, err
		}
		if response.Succeeded {
			return response.Header.Revision, nil
		}
		current = &mvccpb.KeyValue{}
		if kvs := response.Responses[0].GetResponseRange().GetKvs(); len(kvs) > 0 {
			current = kvs[0]
		}
	}
}
