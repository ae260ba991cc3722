package backend

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/crowsnest/crowsnest/internal/worker"
)

const (
	// answerTimeout is how long a store has to answer a request for progress, until it has shown that it does.
	answerTimeout = time.Second
	// requiredAnswers is how many answers in a row show that. One bookmark could be a periodic one.
	requiredAnswers = 3
)

var errUnanswered = errors.New("the store does not answer RequestWatchProgress with a bookmark")

// progress finds out whether a store reports progress on request. Many return nil from
// RequestWatchProgress and do nothing, so only bookmarks count. Until one is overdue, a store has the
// benefit of the doubt: etcd, for one, does not answer before there has been a write.
type progress struct {
	// requests calls the store on a goroutine of its own, since that may block until the answer is read.
	requests *worker.Queue[struct{}]

	mu                       sync.Mutex // guards the fields below
	answers                  int
	askedAt, unansweredSince time.Time
	// refusal is what the last call returned. unanswered holds until there have been requiredAnswers.
	refusal    error
	unanswered bool
}

func newProgress(ctx context.Context, call func(context.Context) error) *progress {
	p := &progress{}
	p.requests = worker.NewQueue(ctx, func([]struct{}) []struct{} {
		err := call(ctx)
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.refusal = err; err != nil {
			p.answers, p.unanswered = 0, true
		}
		return nil
	})
	return p
}

// whyNot returns why requests are of no use, or nil.
func (p *progress) whyNot() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.unanswered = p.answers < requiredAnswers && (p.unanswered || !p.unansweredSince.IsZero() && time.Since(p.unansweredSince) > answerTimeout)
	switch {
	case p.refusal != nil:
		return fmt.Errorf("the store refuses RequestWatchProgress: %w", p.refusal)
	case p.unanswered:
		return errUnanswered
	}
	return nil
}

func (p *progress) request() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.ask()
}

// ask needs mu.
func (p *progress) ask() {
	if p.askedAt = time.Now(); p.unansweredSince.IsZero() {
		p.unansweredSince = p.askedAt
	}
	p.requests.Add(struct{}{})
}

// probe gives a store another chance now and then, in case it was only slow or away.
func (p *progress) probe() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.answers < requiredAnswers && p.unanswered && time.Since(p.askedAt) > answerTimeout {
		p.answers = 0
		p.ask()
	}
}

// answered is for each bookmark that is not behind the events.
func (p *progress) answered() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.answers >= requiredAnswers || p.refusal != nil || time.Since(p.askedAt) > answerTimeout {
		return
	}
	if p.answers, p.unansweredSince = p.answers+1, (time.Time{}); p.answers < requiredAnswers {
		p.ask()
	}
}

// forget starts over.
func (p *progress) forget() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.answers, p.unansweredSince, p.unanswered = 0, time.Time{}, false
}
