//go:build promtool

package dropin

import (
	"encoding/json"
	"os/exec"
	"strings"
	"testing"

	"github.com/crowsnest/crowsnest/internal/expect"
)

type promtoolFields map[string]any

// promtool runs a command on a file with the given content. JSON is YAML too.
func promtool(t *testing.T, command string, content promtoolFields) {
	t.Helper()
	text, err := json.Marshal(content)
	expect.NoError(t, err)
	if out, err := exec.CommandContext(t.Context(), "promtool", command, "rules", writeFile(t, string(text))).CombinedOutput(); err != nil {
		t.Errorf("promtool %s rules: %v\n%s", command, err, out)
	}
}

func TestPromtoolParsesTheDashboard(t *testing.T) {
	var groups []promtoolFields
	for name, query := range readDashboard(t).queries(t) {
		groups = append(groups, promtoolFields{"name": name, "rules": []promtoolFields{{"record": "query", "expr": query.expr}}})
	}
	promtool(t, "check", promtoolFields{"groups": groups})
}

func TestPromtoolEvaluatesTheDashboard(t *testing.T) {
	const (
		refusals = `crowsnest_refusals_total{resource="ships",reason="lagging"}`
		refused  = `{resource="ships",reason="lagging"}`
	)
	type values map[string]string
	type answer map[string]float64
	queries := readDashboard(t).queries(t)
	// Series have a value each minute, and the query is made at the sixth, which is minute 5.
	for name, c := range map[string]struct {
		query  string
		series values
		want   answer
	}{
		"a ready cache is a zero":       {"Is all well?/B", values{`crowsnest_ready{resource="ships"}`: "2x5"}, answer{"{}": 0}},
		"an unready one counts":         {"Is all well?/B", values{`crowsnest_ready{resource="ships"}`: "0x5"}, answer{"{}": 1}},
		"no server is not a zero":       {"Is all well?/B", nil, nil},
		"a counter's first move shows":  {"Refusals/A", values{refusals: "_ _ _ _ _ 7"}, answer{refused: 7}},
		"with what follows it":          {"Refusals/A", values{refusals: "_ _ _ _ 7 9"}, answer{refused: 9}},
		"a later move shows":            {"Refusals/A", values{refusals: "0+3x5"}, answer{refused: 6}},
		"a counter at rest does not":    {"Refusals/A", values{refusals: "_ 7 7 7 7 7"}, nil},
		"nor one after a failed scrape": {"Refusals/A", values{refusals: "7 7 7 stale 7 7"}, nil},
		"an unset limit is not drawn":   {"Process against its limit/C", values{`go_gc_gomemlimit_bytes{}`: "9223372036854775807x5"}, nil},
		"a set limit is": {"Process against its limit/C", values{`go_gc_gomemlimit_bytes{}`: "1024x5"},
			answer{`go_gc_gomemlimit_bytes{job="apiserver",instance="a"}`: 1024}},
		"the budget leaves out live objects": {"Memory against the budget/A",
			values{`crowsnest_memory_bytes{kind="entries"}`: "5x5", `crowsnest_memory_bytes{kind="decoded"}`: "4x5", `crowsnest_memory_bytes{kind="history"}`: "3x5"},
			answer{`{kind="history"}`: 3}},
	} {
		t.Run(name, func(t *testing.T) {
			var input, want []promtoolFields
			for series, values := range c.series {
				input = append(input, promtoolFields{"series": strings.Replace(series, "{", `{job="apiserver",instance="a",`, 1), "values": values})
			}
			for labels, value := range c.want {
				want = append(want, promtoolFields{"labels": labels, "value": value})
			}
			promtool(t, "test", promtoolFields{"tests": []promtoolFields{{
				"interval": "1m", "input_series": input,
				"promql_expr_test": []promtoolFields{{"expr": queries[c.query].expr, "eval_time": "5m", "exp_samples": want}},
			}}})
		})
	}
}
