//go:build kube

package kube

import (
	"fmt"
	"strings"
	"testing"

	"github.com/crowsnest/crowsnest/internal/expect"
)

// soundings is how many fields a Chart has. Its definition then takes about 600 KB, as those of
// large operators do, and a full object about 300 KB.
const soundings = 1500

func chartDefinition(group string) string {
	var fields []string
	for i := range soundings {
		fields = append(fields, fmt.Sprintf(`"sounding%d": {"type": "string", "description": %q}`, i, strings.Repeat(fmt.Sprintf("The depth at mark %d. ", i), 15)))
	}
	return `{"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": "charts.` + group + `"},
		"spec": {"group": "` + group + `", "scope": "Namespaced", "names": {"kind": "Chart", "plural": "charts"}, "versions": [{
			"name": "v1", "served": true, "storage": true,
			"selectableFields": [{"jsonPath": ".spec.sea"}],
			"additionalPrinterColumns": [{"name": "Sea", "type": "string", "jsonPath": ".spec.sea"}],
			"schema": {"openAPIV3Schema": {"type": "object", "properties": {"spec": {"type": "object", "properties": {
				"sea": {"type": "string"}, ` + strings.Join(fields, ",") + `}}}}}}]}}`
}

func chart(group, name, sea string) string {
	var fields []string
	for i := range soundings {
		fields = append(fields, fmt.Sprintf(`"sounding%d": %q`, i, strings.Repeat(fmt.Sprintf("%s %d ", name, i), 15)))
	}
	return fmt.Sprintf(`{"apiVersion": "%s/v1", "kind": "Chart", "metadata": {"name": %q}, "spec": {"sea": %q, %s}}`, group, name, sea, strings.Join(fields, ","))
}

// testCustomResources takes a large definition through a change, which replaces its storage, and
// through deletion and a second life.
func testCustomResources(t *testing.T, p pair) {
	const (
		group      = "charts.example.com"
		definition = "crd/charts." + group
	)
	define := func() {
		p.create(t, chartDefinition(group))
		p.await(t, "", "get", "charts", names)
	}
	define()
	expect.Contains(t, "the definition", p.run(t, "get", definition, "--output=jsonpath={.spec}"), "The depth at mark 1499.")
	p.create(t, chart(group, "dogger", "north")+chart(group, "gotland", "baltic")+chart(group, "viking", "north"))
	p.prints(t, "NAME SEA dogger north viking north", "get", "charts", "--field-selector=spec.sea=north", "--chunk-size=1")
	expect.Contains(t, "the objects", p.run(t, "get", "charts", "--output=json"), "viking 1499")

	watch := p.watch(t, `^ADDED +viking`, "charts", "--field-selector=spec.sea=north")
	p.run(t, "patch", "chart", "gotland", "--type=merge", `--patch={"spec": {"sea": "north"}}`)
	p.run(t, "patch", "chart", "dogger", "--type=merge", `--patch={"spec": {"sea": "irish"}}`)
	expect.Equal(t, "the watch", changes(watch(`^DELETED +dogger`)), "ADDED dogger ADDED viking ADDED gotland DELETED dogger")

	// A new default shows in stored objects that no one has written since, and so does a new version.
	p.run(t, "patch", definition, "--type=json", `--patch=[
		{"op": "add", "path": "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/unit", "value": {"type": "string", "default": "fathom"}},
		{"op": "add", "path": "/spec/versions/-", "value": {"name": "v1beta1", "served": true, "storage": false,
			"schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}}}]`)
	p.await(t, "fathom fathom fathom", "get", "charts", "--output=jsonpath={.items[*].spec.unit}")
	beta := p.run(t, "get", "--raw", "/apis/"+group+"/v1beta1/namespaces/"+p.namespace+"/charts")
	expect.Equal(t, "objects of the new version", strings.Count(beta, `{"apiVersion":"`+group+`/v1beta1","kind":"Chart",`), 3)

	p.run(t, "delete", definition)
	define()
	p.create(t, chart(group, "fastnet", "celtic"))
	p.prints(t, "NAME SEA fastnet celtic", "get", "charts")
}
