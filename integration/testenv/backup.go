package testenv

import (
	"context"
	"os"
	"path/filepath"

	"go.etcd.io/etcd/etcdutl/v3/snapshot"
	"go.uber.org/zap"

	"github.com/crowsnest/crowsnest/internal/expect"
)

// Backup is the path of a file such as "etcdctl snapshot save" writes.
type Backup string

// RestoreOptions are the choices of an operator who restores a backup.
type RestoreOptions struct {
	// BumpRevision, unless zero, is added to the backup's revision, which is marked compacted.
	BumpRevision uint64
	// NewClusterID gives the restored cluster another identity. Without it nothing but the
	// data tells clients of the restore.
	NewClusterID bool
}

// Backup saves the cluster's present state.
func (e *Etcd) Backup() Backup {
	e.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), Timeout)
	defer cancel()
	path := filepath.Join(e.t.TempDir(), "backup.db")
	_, err := snapshot.NewV3(zap.NewNop()).Save(ctx, e.clientConfig(e.Leader().Endpoint()), path)
	expect.NoError(e.t, err)
	return Backup(path)
}

// Restore stops the cluster and starts it from a backup, on the same ports.
func (e *Etcd) Restore(backup Backup, opts RestoreOptions) {
	e.t.Helper()
	e.Stop()
	if opts.NewClusterID {
		e.token += "+"
	}
	for _, m := range e.Members {
		expect.NoError(e.t, os.RemoveAll(m.dir))
		expect.NoError(e.t, snapshot.NewV3(zap.NewNop()).Restore(snapshot.RestoreConfig{
			SnapshotPath:        string(backup),
			Name:                m.name,
			OutputDataDir:       m.dir,
			PeerURLs:            []string{m.peerURL()},
			InitialCluster:      e.initialCluster(),
			InitialClusterToken: e.token,
			RevisionBump:        opts.BumpRevision,
			MarkCompacted:       opts.BumpRevision > 0,
		}))
	}
	e.Start()
}
