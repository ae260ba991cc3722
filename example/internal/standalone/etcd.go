package standalone

import (
	"context"
	"fmt"

	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"

	"github.com/crowsnest/crowsnest/internal/embedetcd"
)

// Etcd is a one-member etcd in this process.
//
// It checks no credentials, so it opens no TCP port, not even on loopback: its
// only listener is a unix socket in a directory that only this user can enter.
type Etcd struct {
	// Endpoint is the URL for clients.
	Endpoint string

	server   *embedetcd.Member
	dir      *Dir
	logLevel zap.AtomicLevel
}

// StartEtcd starts etcd on the directory's data and waits until it serves.
func (d *Dir) StartEtcd(ctx context.Context) (*Etcd, error) {
	logging := zap.NewProductionConfig()
	logging.Level.SetLevel(zap.ErrorLevel)
	logger, err := logging.Build()
	if err != nil {
		return nil, err
	}
	socket, err := d.prepareSocket()
	if err != nil {
		return nil, fmt.Errorf("making a place for etcd's socket: %w", err)
	}

	config := embedetcd.NewConfig(d.file("etcd"), socket)
	config.ZapLoggerBuilder = embed.NewZapLoggerBuilder(logger)
	server, err := embedetcd.Start(config)
	if err != nil {
		_ = d.removeSocket()
		return nil, fmt.Errorf("starting etcd in %s: %w", config.Dir, err)
	}
	if err := server.WaitReady(ctx); err != nil {
		logging.Level.SetLevel(zap.PanicLevel)
		server.Kill()
		_ = d.removeSocket()
		return nil, fmt.Errorf("starting etcd in %s: %w", config.Dir, err)
	}
	return &Etcd{Endpoint: socket.String(), server: server, dir: d, logLevel: logging.Level}, nil
}

// Close stops etcd and removes its socket.
func (e *Etcd) Close() error {
	// etcd reports the closing of its own listener as an error.
	e.logLevel.SetLevel(zap.PanicLevel)
	e.server.Close()
	return e.dir.removeSocket()
}
