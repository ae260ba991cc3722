package conn

import (
	"bytes"
	"io"
	"math"
	"net"
	"testing"
	"testing/iotest"

	"golang.org/x/net/http2"

	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestWhichLaneTakesAStream(t *testing.T) {
	for name, c := range map[string]struct {
		streams []int64
		limit   int64
		want    int
	}{
		"no limit":              {[]int64{1_000_000}, math.MaxUint32, 0},
		"the first has room":    {[]int64{49, 0}, 100, 0},
		"half is for requests":  {[]int64{50, 99}, 100, 1},
		"a gap is filled":       {[]int64{50, 100, 3, 100}, 100, 2},
		"all are full":          {[]int64{50, 100}, 100, 2},
		"the limit has dropped": {[]int64{500, 30}, 20, 2},
		"a limit of one":        {[]int64{0}, 1, 1},
	} {
		expect.Equal(t, name, firstWithRoom(c.streams, c.limit), c.want)
	}
}

type readerConn struct {
	net.Conn
	reader io.Reader
}

func (c readerConn) Read(p []byte) (int, error) { return c.reader.Read(p) }

func TestTheLimitIsReadFromTheFirstFrame(t *testing.T) {
	var limit streamLimit
	connect := func(settings ...http2.Setting) int64 {
		var sent bytes.Buffer
		framer := http2.NewFramer(&sent, nil)
		expect.NoError(t, framer.WriteSettings(settings...))
		expect.NoError(t, framer.WritePing(false, [8]byte{}))
		want := bytes.Clone(sent.Bytes())
		got, err := io.ReadAll(&settingsConn{Conn: readerConn{reader: iotest.OneByteReader(&sent)}, limit: &limit})
		expect.NoError(t, err)
		expect.Equal(t, "what gRPC reads", got, want)
		return limit.get()
	}
	streams := func(n uint32) http2.Setting { return http2.Setting{ID: http2.SettingMaxConcurrentStreams, Val: n} }
	expect.Equal(t, "none", connect(), math.MaxUint32)
	expect.Equal(t, "one", connect(http2.Setting{ID: http2.SettingMaxFrameSize, Val: 1 << 14}, streams(100)), 100)
	expect.Equal(t, "a higher one", connect(streams(250)), 100)
	expect.Equal(t, "a lower one", connect(streams(20)), 20)
}

func TestWhichEndpointsUseTLS(t *testing.T) {
	for endpoint, want := range map[string][2]bool{ // without and with TLS files
		"https://127.0.0.1:1": {true, true},
		"unixs:///socket":     {true, true},
		"http://127.0.0.1:1":  {false, false},
		"unix://kine.sock":    {false, true},
		"127.0.0.1:1":         {false, true},
	} {
		expect.Equal(t, endpoint, [2]bool{usesTLS(endpoint, false), usesTLS(endpoint, true)}, want)
	}
}
