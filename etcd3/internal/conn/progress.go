package conn

import (
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
)

// maxSilence is how long a stream may ignore progress requests, on an etcd that used to answer them.
const maxSilence = 30 * time.Second

// progressRequests asks etcd how far one watch has come, on whichever stream carries it. etcd
// drops such requests freely, so whoever needs the answer repeats the call.
type progressRequests struct {
	mu     sync.Mutex // guards the fields below
	stream etcdserverpb.Watch_WatchClient
	hangUp func()
	// answers is set once any stream has sent progress; owedSince is the first request since the last message.
	answers   bool
	owedSince time.Time
	// sending is set during a Send, of which gRPC allows one at a time. Another request is then dropped.
	sending bool
}

// attach takes nil while there is no stream.
func (p *progressRequests) attach(stream etcdserverpb.Watch_WatchClient, hangUp func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stream, p.hangUp, p.owedSince = stream, hangUp, time.Time{}
}

func (p *progressRequests) heard(progress bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.answers = p.answers || progress
	p.owedSince = time.Time{}
}

func (p *progressRequests) request() {
	p.mu.Lock()
	defer p.mu.Unlock()
	stream := p.stream
	if p.owedSince.IsZero() {
		p.owedSince = time.Now()
	} else if stream != nil && p.answers && time.Since(p.owedSince) > maxSilence {
		p.hangUp()
	}
	if stream == nil || p.sending {
		return
	}
	p.sending = true
	p.mu.Unlock()
	// If this fails, so does Recv, which resumes the stream.
	_ = stream.Send(&etcdserverpb.WatchRequest{RequestUnion: &etcdserverpb.WatchRequest_ProgressRequest{ProgressRequest: &etcdserverpb.WatchProgressRequest{}}})
	p.mu.Lock()
	p.sending = false
}
