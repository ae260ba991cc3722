package suite

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/http"

	"github.com/crowsnest/crowsnest/bench/internal/check"
)

// Clients describes watch-list clients on real sockets, each with a connection of its own.
type Clients struct {
	Count       int
	URL         string
	Certificate []byte
	Format      string
	Gzip        bool
}

// WatchList runs the clients at once, each up to its end bookmark, and returns what each received.
func (o *Outside) WatchList(c Clients, tallies *[]check.Tally) error {
	certificate, err := x509.ParseCertificate(c.Certificate)
	if err != nil {
		return err
	}
	roots := x509.NewCertPool()
	roots.AddCert(certificate)
	*tallies = make([]check.Tally, c.Count)
	return parallel(c.Count, func(i int) (err error) {
		transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, ForceAttemptHTTP2: true, DisableCompression: !c.Gzip}
		defer transport.CloseIdleConnections()
		(*tallies)[i], err = o.watchList(transport, c)
		return err
	})
}

func (o *Outside) watchList(transport *http.Transport, c Clients) (check.Tally, error) {
	request, err := http.NewRequestWithContext(o.ctx, http.MethodGet, c.URL, nil)
	if err != nil {
		return check.Tally{}, err
	}
	request.Header.Set("Accept", c.Format)
	response, err := transport.RoundTrip(request)
	if err != nil {
		return check.Tally{}, err
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusOK || response.ProtoMajor != 2 || response.Uncompressed != c.Gzip {
		return check.Tally{}, fmt.Errorf("got %s over %s with gzip %t, want 200 over HTTP/2 with gzip %t", response.Status, response.Proto, response.Uncompressed, c.Gzip)
	}
	var scanner check.Scanner
	for buffer := make([]byte, 64<<10); !scanner.Synced(); {
		n, err := response.Body.Read(buffer)
		_, _ = scanner.Write(buffer[:n])
		if err != nil && !scanner.Synced() {
			return check.Tally{}, fmt.Errorf("the stream ended after %d initial events: %w", scanner.Tally.Count, err)
		}
	}
	return scanner.Tally, nil
}
