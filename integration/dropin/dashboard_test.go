package dropin

import (
	"encoding/json"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/crowsnest/crowsnest/internal/expect"
)

// dashboard is the part of Grafana's model that the tests read.
type dashboard struct {
	Templating struct {
		List []struct {
			Name, Type, Query string
			Datasource        datasource
		}
	}
	Panels []struct {
		Title, Description string
		Datasource         datasource
		FieldConfig        struct{ Defaults struct{ Unit string } }
		Targets            []struct {
			RefID, Expr, LegendFormat string
			Datasource                datasource
		}
	}
}

type datasource struct{ Type, UID string }

func readDashboard(t *testing.T) (d dashboard) {
	t.Helper()
	text, err := os.ReadFile("../../docs/alerts/dashboard.json")
	expect.NoError(t, err)
	expect.NoError(t, json.Unmarshal(text, &d))
	if len(d.Panels) == 0 || len(d.Templating.List) == 0 {
		t.Fatal("found no panels or no variables")
	}
	return d
}

// dashboardQuery is what Grafana asks Prometheus for a panel or a variable.
type dashboardQuery struct {
	expr string
	// shown are the labels that Grafana reads from the answer.
	shown []string
}

var (
	labelValuesCall = regexp.MustCompile(`^label_values\((.+), (\w+)\)$`)
	legendLabel     = regexp.MustCompile(`{{\s*(\w+)\s*}}`)
	grafanaValues   = strings.NewReplacer("$job", "apiserver", "$instance", ".+", "$__interval", "2m", "$__rate_interval", "4m")
)

// queries returns them by "title/refId" or "$variable", with values in the place of variables.
func (d dashboard) queries(t *testing.T) map[string]dashboardQuery {
	t.Helper()
	all := map[string]dashboardQuery{}
	add := func(name, expr string, shown ...string) {
		expr = grafanaValues.Replace(expr)
		if _, repeated := all[name]; repeated || strings.Contains(expr, "$") {
			t.Fatalf("%s is there twice, or has an unknown variable: %s", name, expr)
		}
		all[name] = dashboardQuery{expr, shown}
	}
	for _, variable := range d.Templating.List {
		if variable.Type != "query" {
			continue
		}
		// The call is Grafana's own, and its first argument is PromQL.
		call := labelValuesCall.FindStringSubmatch(variable.Query)
		if call == nil {
			t.Fatalf("$%s is not label_values(selector, label): %s", variable.Name, variable.Query)
		}
		add("$"+variable.Name, call[1], call[2])
	}
	for _, panel := range d.Panels {
		for _, target := range panel.Targets {
			var shown []string
			for _, label := range legendLabel.FindAllStringSubmatch(target.LegendFormat, -1) {
				shown = append(shown, label[1])
			}
			add(panel.Title+"/"+target.RefID, target.Expr, shown...)
		}
	}
	return all
}

func TestDashboardFollowsItsVariables(t *testing.T) {
	d, chosen := readDashboard(t), datasource{"prometheus", "${datasource}"}
	var variables []string
	for _, variable := range d.Templating.List {
		variables = append(variables, variable.Type+" "+variable.Name)
		if variable.Type == "query" {
			expect.Equal(t, "the data source of $"+variable.Name, variable.Datasource, chosen)
		}
	}
	expect.Equal(t, "variables", variables, []string{"datasource datasource", "query job", "query instance"})
	for _, panel := range d.Panels {
		if panel.Description == "" || panel.FieldConfig.Defaults.Unit == "" || len(panel.Targets) == 0 {
			t.Errorf("%s lacks a description, a unit or a query", panel.Title)
		}
		expect.Equal(t, "the data source of "+panel.Title, panel.Datasource, chosen)
		for _, target := range panel.Targets {
			expect.Equal(t, "the data source of a query of "+panel.Title, target.Datasource, chosen)
			selectors, _ := namesIn(target.Expr)
			for _, s := range selectors {
				expect.Contains(t, panel.Title+": the matchers of "+s.metric, s.matchers, `job="$job", instance=~"$instance"`)
			}
		}
	}
}
