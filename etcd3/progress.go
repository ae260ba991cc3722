package etcd3

import (
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
)

const (
	// A request that could bring nothing new is repeated at growing intervals, however many ask.
	minProgressInterval = 2 * time.Millisecond
	maxProgressInterval = 100 * time.Millisecond
	// maxSilence is how long a stream may ignore progress requests, on an etcd that used to answer them.
	maxSilence = 30 * time.Second
)

// progressRequests asks etcd how far one watch has come, on whichever stream carries it. etcd
// drops such requests freely, so whoever needs the answer repeats the call.
type progressRequests struct {
	sendMu sync.Mutex // serializes Send

	mu     sync.Mutex // guards the fields below
	stream etcdserverpb.Watch_WatchClient
	hangUp func()
	// answers is set once any stream has sent progress; owedSince is the first request since the last message.
	answers   bool
	owedSince time.Time
	pace      progressPace
}

// attach takes nil while there is no stream.
func (p *progressRequests) attach(stream etcdserverpb.Watch_WatchClient, hangUp func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stream, p.hangUp, p.owedSince, p.pace = stream, hangUp, time.Time{}, progressPace{}
}

func (p *progressRequests) heard(progress bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.answers = p.answers || progress
	p.owedSince = time.Time{}
}

// requestPaced is request, unless another would be in vain just now.
func (p *progressRequests) requestPaced(need progressNeed) {
	p.mu.Lock()
	due := p.pace.allow(need, time.Now())
	p.mu.Unlock()
	if due {
		p.request()
	}
}

func (p *progressRequests) request() {
	p.mu.Lock()
	stream := p.stream
	if p.owedSince.IsZero() {
		p.owedSince = time.Now()
	} else if stream != nil && p.answers && time.Since(p.owedSince) > maxSilence {
		p.hangUp()
	}
	p.mu.Unlock()
	if stream == nil {
		return
	}
	p.sendMu.Lock()
	defer p.sendMu.Unlock()
	// If this fails, so does Recv, which resumes the stream.
	_ = stream.Send(&etcdserverpb.WatchRequest{RequestUnion: &etcdserverpb.WatchRequest_ProgressRequest{
		ProgressRequest: &etcdserverpb.WatchProgressRequest{},
	}})
}

// progressNeed is a caller who wants a revision, when the stream has received another and etcd
// is known to have a third.
type progressNeed struct{ wanted, received, known int64 }

// progressPace is the last request that was sent.
type progressPace struct {
	progressNeed
	at       time.Time
	interval time.Duration
}

// allow reports whether to send a request. It goes at once if the last one was met, or was sent
// before the revision was known to exist. Otherwise it is a repetition, perhaps on behalf of a
// revision that etcd will never reach.
func (p *progressPace) allow(need progressNeed, now time.Time) bool {
	switch {
	case need.received >= p.wanted, p.known < need.wanted && need.wanted <= need.known:
		p.interval = minProgressInterval
	case now.Sub(p.at) >= p.interval:
		p.interval = min(2*p.interval, maxProgressInterval)
	default:
		return false
	}
	p.progressNeed, p.at = need, now
	return true
}
