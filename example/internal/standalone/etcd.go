package standalone

import (
	"context"
	"fmt"
	"net/url"

	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"
)

// Etcd is a one-member etcd in this process.
//
// It checks no credentials, so it opens no TCP port, not even on loopback: its
// only listener is a unix socket in a directory that only this user can enter.
type Etcd struct {
	// Endpoint is the URL for clients.
	Endpoint string

	server   *embed.Etcd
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

	config := embed.NewConfig()
	config.Dir = d.file("etcd")
	config.ListenClientUrls, config.AdvertiseClientUrls = []url.URL{socket}, []url.URL{socket}
	// A member needs a peer URL as part of its identity, even with no peers to listen for.
	config.ListenPeerUrls, config.AdvertisePeerUrls = nil, []url.URL{{Scheme: "unix", Path: "/unused"}}
	config.InitialCluster = config.InitialClusterFromName(config.Name)
	config.EnableGRPCGateway = false
	config.ZapLoggerBuilder = embed.NewZapLoggerBuilder(logger)

	server, err := embed.StartEtcd(config)
	if err != nil {
		_ = d.removeSocket()
		return nil, fmt.Errorf("starting etcd in %s: %w", config.Dir, err)
	}
	etcd := &Etcd{Endpoint: socket.String(), server: server, dir: d, logLevel: logging.Level}
	select {
	case <-server.Server.ReadyNotify():
		return etcd, nil
	case <-server.Server.StopNotify():
		err = fmt.Errorf("etcd in %s stopped while starting", config.Dir)
	case <-ctx.Done():
		err = ctx.Err()
	}
	// Close alone would wait for a member that is not ready yet.
	server.Server.HardStop()
	_ = etcd.Close()
	return nil, err
}

// Close stops etcd and removes its socket.
func (e *Etcd) Close() error {
	// etcd reports the closing of its own listener as an error.
	e.logLevel.SetLevel(zap.PanicLevel)
	e.server.Close()
	return e.dir.removeSocket()
}
