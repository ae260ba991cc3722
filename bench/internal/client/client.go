// Package client reads collections over TLS and HTTP/2, and tallies the stamps in what it gets.
package client

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"slices"

	"github.com/klauspost/compress/gzip"

	"github.com/crowsnest/crowsnest/bench/internal/check"
)

// A Server says where to connect, and as whom. Certificate is PEM.
type Server struct {
	URL, Token  string
	Certificate []byte
}

// A Request is one list, or the initial events of one watch.
type Request struct {
	// Target is a path and a query.
	Target string
	Accept string
	Gzip   bool
	// Watch ends the request at the bookmark that closes the initial events.
	Watch bool
}

// gzipAbove is a size from which the server must grant a request for gzip.
const gzipAbove = 256 << 10

// A Connection is one client, for one goroutine.
type Connection struct {
	server    Server
	transport *http.Transport
	buffer    []byte
}

// Connect returns a client that dials with its first request. The caller must close it.
func (s Server) Connect() *Connection {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(s.Certificate)
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, ForceAttemptHTTP2: true, DisableCompression: true}
	return &Connection{server: s, transport: transport, buffer: make([]byte, 64<<10)}
}

// Close hangs up.
func (c *Connection) Close() { c.transport.CloseIdleConnections() }

// Read makes the request, and one more for each further page.
func (c *Connection) Read(ctx context.Context, r Request) (check.Tally, error) {
	var all check.Tally
	for first := r.Target; ; {
		p, err := c.fetch(ctx, r)
		if err != nil {
			return all, fmt.Errorf("GET %s as %s: %w", r.Target, r.Accept, err)
		}
		all.Merge(p.Tally)
		token := p.continueToken()
		if token == "" {
			return all, nil
		}
		r.Target = first + "&continue=" + token
	}
}

// Follow reads a compressed watch-list until that fails. From its bookmark on, it tells seen of the events since.
func (c *Connection) Follow(ctx context.Context, r Request, seen func(check.Tally)) error {
	response, err := c.send(ctx, r)
	if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	body, err := gzip.NewReader(response.Body)
	if err != nil {
		return fmt.Errorf("got %s, and no gzip: %w", response.Status, err)
	}
	var scanner check.Scanner
	for synced := false; ; {
		n, err := body.Read(c.buffer)
		if _, _ = scanner.Write(c.buffer[:n]); !synced && scanner.Synced() {
			synced, scanner.Tally = true, check.Tally{}
		}
		if synced {
			seen(scanner.Tally)
		}
		if err != nil {
			return err
		}
	}
}

// A page is what is kept of one response.
type page struct {
	check.Scanner
	head    []byte
	size    int
	gzipped bool
}

var continueField = regexp.MustCompile(`"continue":"([^"\n]+)"`)

// continueToken looks at both ends of a JSON list: that of a custom resource has its metadata last.
func (p *page) continueToken() string {
	if match := continueField.FindSubmatch(slices.Concat(p.head, []byte("\n"), p.Tail())); match != nil {
		return string(match[1])
	}
	return ""
}

func (c *Connection) fetch(ctx context.Context, r Request) (*page, error) {
	response, err := c.send(ctx, r)
	if err != nil {
		return nil, err
	}
	defer func() { _ = response.Body.Close() }()
	p := &page{head: make([]byte, 0, 1024), gzipped: response.Header.Get("Content-Encoding") == "gzip"}
	var body io.Reader = response.Body
	if p.gzipped {
		if body, err = gzip.NewReader(bufio.NewReaderSize(body, len(c.buffer))); err != nil {
			return nil, err
		}
	}
	for err == nil {
		var n int
		n, err = body.Read(c.buffer)
		p.size += n
		p.head = append(p.head, c.buffer[:min(n, cap(p.head)-len(p.head))]...)
		_, _ = p.Write(c.buffer[:n])
		if r.Watch && p.Synced() {
			err = io.EOF
		}
	}
	switch {
	case response.StatusCode != http.StatusOK || response.ProtoMajor != 2:
		return nil, fmt.Errorf("got %s over %s, want 200 over HTTP/2: %q", response.Status, response.Proto, p.head)
	case !errors.Is(err, io.EOF), r.Watch && !p.Synced():
		return nil, fmt.Errorf("the response ended early, after %d objects: %w", p.Tally.Count, err)
	case p.gzipped != r.Gzip && (p.gzipped || p.size > gzipAbove):
		return nil, fmt.Errorf("got gzip: %t, want %t", p.gzipped, r.Gzip)
	}
	return p, nil
}

func (c *Connection) send(ctx context.Context, r Request) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, c.server.URL+r.Target, nil)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Authorization", "Bearer "+c.server.Token)
	request.Header.Set("Accept", r.Accept)
	if r.Gzip {
		request.Header.Set("Accept-Encoding", "gzip")
	}
	return c.transport.RoundTrip(request)
}
