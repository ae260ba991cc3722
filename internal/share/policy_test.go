package share

import (
	"strings"
	"testing"

	"github.com/crowsnest/crowsnest/internal/upstream"
)

func TestDecide(t *testing.T) {
	compact, indented := upstream.Format{Accept: "application/json"}, upstream.Format{Accept: "application/json", Pretty: true}
	for _, c := range []struct {
		facts facts
		want  outcome
	}{
		{facts{plain: true, format: compact}, shared},
		{facts{format: compact}, notPlain},
		{facts{plain: true, format: compact, stopped: true}, stopped},
		{facts{plain: true}, otherFormat},
		{facts{plain: true, format: indented}, otherFormat},
		{facts{plain: true, format: compact, auditsBody: true}, audited},
		{facts{plain: true, format: indented, auditsBody: true, watch: true}, shared},
		{facts{plain: true, format: compact, websocket: true, watch: true}, otherFormat},
	} {
		if got := decide(c.facts); got != c.want {
			t.Errorf("%+v: got %s, want %s", c.facts, got, c.want)
		}
	}
}

func TestCoversMultiple(t *testing.T) {
	for bounds, want := range map[[2]int64]bool{{0, 1}: true, {1, 10}: false, {1, 11}: true, {10, 11}: true, {11, 20}: false, {11, 500}: true} {
		if got := coversMultiple(bounds[0], bounds[1], 10); got != want {
			t.Errorf("%v: got %t", bounds, got)
		}
	}
}

func TestWhyNotShared(t *testing.T) {
	for _, c := range []struct {
		outcomes []outcome
		want     string
	}{
		{nil, "no list"},
		{[]outcome{otherFormat}, "tables"},
		{[]outcome{notPlain, otherFormat}, "registry"},
		{[]outcome{audited, otherFormat}, "audit"},
		{[]outcome{shared, otherFormat, audited, notPlain}, ""},
		{[]outcome{shared, stopped}, "differ"},
	} {
		var r Resource
		for _, o := range c.outcomes {
			r.note(o)
		}
		if got := r.WhyNotShared(); !strings.Contains(got, c.want) || (got == "") != (c.want == "") {
			t.Errorf("after %v: got %q, want %q", c.outcomes, got, c.want)
		}
	}
}
