package feed

import (
	"testing"
	"time"
)

func TestWhenProgressIsRequestedAgain(t *testing.T) {
	last := Need{Wanted: 15, Received: 10, Known: 20}
	for name, c := range map[string]struct {
		need  Need
		after time.Duration
		want  bool
	}{
		"the same revision":              {need: last},
		"the same, later":                {need: last, after: minProgressInterval, want: true},
		"another that the last covers":   {need: Need{Wanted: 20, Received: 10, Known: 20}},
		"one that etcd has made since":   {need: Need{Wanted: 21, Received: 10, Known: 21}, want: true},
		"one that etcd may not have":     {need: Need{Wanted: 99, Received: 10, Known: 21}},
		"any, once the last has arrived": {need: Need{Wanted: 99, Received: 20, Known: 21}, want: true},
	} {
		var pace Pace
		now := time.Now()
		if first, got := allows(&pace, last, now), allows(&pace, c.need, now.Add(c.after)); !first || got != c.want {
			t.Errorf("%s: got %t, then %t", name, first, got)
		}
	}
}

func TestFutureRevisionsShareTheirRequests(t *testing.T) {
	var pace Pace
	sent, start := 0, time.Now()
	for i := range int64(10_000) {
		if allows(&pace, Need{Wanted: 1e9 + i, Received: i, Known: i}, start.Add(time.Duration(i)*time.Millisecond)) {
			sent++
		}
	}
	if sent < 100 || sent > 110 {
		t.Errorf("%d requests in ten seconds, want about one in %v", sent, maxProgressInterval)
	}
}

func allows(p *Pace, need Need, now time.Time) bool {
	send, _ := p.Allow(need, now)
	return send
}
