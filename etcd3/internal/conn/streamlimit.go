package conn

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math"
	"net"
	"sync/atomic"

	"golang.org/x/net/http2"
	"google.golang.org/grpc/credentials"
)

// streamLimit is the fewest streams that any member of a cluster, or a proxy before it, has
// allowed on one connection.
//
// gRPC does not tell, and makes a stream past the limit wait in silence for another to end, which
// a watch never does. So the limit is read from the first frame of each connection, where HTTP/2
// has the server state its settings.
type streamLimit struct {
	lowest atomic.Int64 // 0 until a server has named one
}

func (l *streamLimit) get() int64 {
	if limit := l.lowest.Load(); limit > 0 {
		return limit
	}
	return math.MaxUint32
}

func (l *streamLimit) lowerTo(limit int64) {
	for lowest := l.lowest.Load(); limit > 0 && (lowest == 0 || limit < lowest); lowest = l.lowest.Load() {
		l.lowest.CompareAndSwap(lowest, limit)
	}
}

// limitReader is transport credentials whose connections report to a streamLimit. Only here does
// gRPC hand over a connection above TLS.
type limitReader struct {
	credentials.TransportCredentials
	limit *streamLimit
}

func (r limitReader) Clone() credentials.TransportCredentials {
	return limitReader{r.TransportCredentials.Clone(), r.limit}
}

func (r limitReader) ClientHandshake(ctx context.Context, authority string, raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	conn, info, err := r.TransportCredentials.ClientHandshake(ctx, authority, raw)
	if err != nil {
		return nil, nil, err
	}
	return &settingsConn{Conn: conn, limit: r.limit}, info, nil
}

// maxFirstFrame is the largest frame that a server may send unasked.
const maxFirstFrame = 16 << 10

// settingsConn keeps a copy of what is read until that holds the first frame.
type settingsConn struct {
	net.Conn
	limit *streamLimit // nil from then on
	start []byte
}

func (c *settingsConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if c.limit != nil {
		c.start = append(c.start, p[:n]...)
		if limit, whole := announcedLimit(c.start); whole {
			c.limit.lowerTo(limit)
			c.limit, c.start = nil, nil
		}
	}
	return n, err
}

// announcedLimit returns 0 if the first frame names no limit, and false if data ends within it.
func announcedLimit(data []byte) (limit int64, whole bool) {
	framer := http2.NewFramer(nil, bytes.NewReader(data))
	framer.SetMaxReadFrameSize(maxFirstFrame)
	frame, err := framer.ReadFrame()
	if settings, ok := frame.(*http2.SettingsFrame); ok {
		value, _ := settings.Value(http2.SettingMaxConcurrentStreams)
		return int64(value), true
	}
	return 0, !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF)
}
