package share

import (
	"strings"
	"testing"
)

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
		{[]outcome{shared, distrusted}, "differ"},
	} {
		var r Resource
		for _, o := range c.outcomes {
			r.lists.note(o)
			r.distrusted.Store(o == distrusted)
		}
		if got := r.WhyNotShared(); !strings.Contains(got, c.want) || (got == "") != (c.want == "") {
			t.Errorf("after %v: got %q, want %q", c.outcomes, got, c.want)
		}
	}
}
