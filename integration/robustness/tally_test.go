package robustness

import (
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/storage/testing/correctness"
)

// tally counts what rounds have exercised. Replicas that refused everything would pass every checker.
type tally map[string]int

// enough is far below what one round gives.
var enough = tally{
	"Create": 3, "Update": 50, "Delete": 10, "refused writes": 10,
	"Consistent Get": 10, "NotOlderThan Get": 10,
	"Consistent List": 30, "NotOlderThan List": 10, "Exact List": 10, "continued lists": 5,
	"watch-lists": 5, "unmarked starts": 3, "watches from a revision": 5, "watches resumed on the other replica": 3,
	"selective watches": 5, "watches that fell behind": 1, "watches that finished": 3,
	"events": 500, "bookmarks": 20,
}

func (t tally) add(h *history) {
	for _, o := range h.operations {
		switch op := string(o.request.Op); {
		case o.response.Err != nil:
			t.count("refused writes", !o.isRead())
			t.count("compacted lists", h.compactedAway(o))
		case o.request.Op == correctness.OpGet:
			t[string(correctness.GetReadConsistency(o.request.Get.Options))+" Get"]++
		case o.request.Op == correctness.OpList:
			mode, _ := listMode(o)
			t[string(mode)+" List"]++
			t.count("continued lists", o.request.List.Options.Predicate.Continue != "")
		default:
			t.count(op, o.written() != nil)
		}
	}
	for _, r := range h.ledger.after(h.start) {
		t.count("revisions of several keys", len(r.changes) > 1)
		for _, o := range h.unknown {
			t.count("unanswered writes that happened", r.mayComeFrom(o) && r.changes[0].after != nil)
		}
	}
	for _, s := range h.streams {
		t.count("watches that got 410", apierrors.IsResourceExpired(s.err))
		t.count("watches that fell behind", s.filled && !s.stock)
		t.count("watches that finished", s.ending == finished)
		if q, _ := h.sequelOf(s); q != nil && len(s.events) > 0 {
			t.count("watch-lists", s.isWatchList())
			t.count("unmarked starts", !s.isWatchList() && s.requested() == 0)
			t.count("watches from a revision", !s.wantsSnapshot() && s.requested() > 0)
			t.count("watches resumed on the other replica", s.resumed)
			t.count("selective watches", s.query.Labels != "" || s.query.Fields != "")
			changes := len(q.changes())
			t["events"] += changes
			t["bookmarks"] += len(q.got) - changes
		}
	}
}

func (t tally) count(what string, happened bool) {
	if happened {
		t[what]++
	}
}

func (t tally) expectEnough(tb testing.TB, s *system) {
	tb.Helper()
	tb.Logf("exercised: %v", t)
	expect := func(what string, least int) {
		if t[what] < least {
			tb.Errorf("too little was exercised: %d of %q, want at least %d", t[what], what, least)
		}
	}
	for what, least := range enough {
		expect(what, least)
	}
	for _, f := range s.faults() {
		expect(f.name, 1)
	}
	if s.hasWideRevisions() {
		expect("revisions of several keys", 10)
	}
}
