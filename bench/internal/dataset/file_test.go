package dataset

import (
	"bytes"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	corev1 "k8s.io/api/core/v1"

	"github.com/crowsnest/crowsnest/bench/internal/check"
	"github.com/crowsnest/crowsnest/internal/expect"
)

func read(content, kind string) (*Corpus, error) {
	return Read(strings.NewReader(content), "objects", kind)
}

const (
	mapA   = `{"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":"a"},"data":{"word":"žluť"}}`
	mapB   = `{"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":"b"}}`
	widget = `{"apiVersion":"example.com/v1","kind":"Widget","metadata":{"name":"w"},"spec":{"size":9007199254740993}}`

	mapsAsYAML = `apiVersion: v1
kind: List
items:
- {apiVersion: v1, kind: ConfigMap, metadata: {name: a}, data: {word: žluť}}
- {apiVersion: v1, kind: ConfigMap, metadata: {name: b}}
`
)

func list(items ...string) string {
	return `{"apiVersion":"v1","kind":"List","items":[` + strings.Join(items, ",") + `]}`
}

func TestReadTakesWhatKubectlPrints(t *testing.T) {
	powerShell, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(strings.ReplaceAll(mapsAsYAML, "\n", "\r\n"))
	expect.NoError(t, err)
	for name, content := range map[string]string{
		"JSON list":      list(mapA, mapB),
		"JSON objects":   mapA + "\n" + mapB,
		"JSON array":     "[" + mapA + "," + mapB + "]",
		"JSON arrays":    "[" + mapA + "]\n[" + mapB + "]",
		"array of lists": "[" + list(mapA) + "," + list(mapB) + "]",
		"YAML sequence":  "- " + mapA + "\n- " + mapB,
		"YAML in braces": "---\n{apiVersion: v1, kind: List, items: [" + mapA + "," + mapB + ",],}",
		"YAML list":      mapsAsYAML,
		"YAML documents": "---\n# nothing\n---\n" + mapA + "\n---\n" + mapB + "\n---\n",
		"UTF-8 with BOM": "\ufeff" + list(mapA, mapB),
		"UTF-16":         powerShell,
		"other kinds":    list(mapA, widget, mapB),
		"raw list":       `{"apiVersion":"v1","kind":"ConfigMapList","items":[{"metadata":{"name":"a"},"data":{"word":"žluť"}},{"metadata":{"name":"b"}}]}`,
	} {
		t.Run(name, func(t *testing.T) {
			c, err := read(content, "configmap")
			expect.NoError(t, err)
			if got := typed[*corev1.ConfigMap](t, c, 2); c.Samples() != 2 || got.Data["word"] != "žluť" || !strings.HasPrefix(got.Name, "a-") {
				t.Errorf("got %d samples, and the third object %v", c.Samples(), got)
			}
		})
	}
}

func TestReadNamesWhatIsWrong(t *testing.T) {
	for content, want := range map[string]string{
		"":                             "holds no objects",
		list():                         "holds no objects",
		"NAME   READY\nweb-1  1/1\n":   "document 1 is neither an object nor a List",
		"[" + mapA + ",7]":             "item 2 of document 1 is neither an object nor a List",
		mapsAsYAML + mapsAsYAML:        `line 6: key "apiVersion" already set in map; if one output was appended to another, put a line of ---`,
		"---\n" + mapA + "\n" + mapB:   "did not find expected <document start>",
		mapA + "\n\n{]":                "line 3: invalid character ']'",
		list(mapA)[:60]:                "is not the output of kubectl get",
		mapA + `{"name":"left-pad"}`:   "document 2 has no kind",
		list(mapA, mapB, widget):       "example.com/v1/Widget (1), v1/ConfigMap (2): choose one of these with -kind",
		"apiVersion: v1\nkind: Status": `of kind "Status") that lacks`,
		`{"apiVersion":"v1","kind":"Pod","metadata":{"name":"p"},"spec":{"containers":7}}`: `Pod "p": `,
		`{"apiVersion":"x/v1","kind":"X","metadata":{"name":"x","labels":[]}}`:             `X "x": its metadata`,
	} {
		if _, err := read(content, ""); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got the error %v, want one with %q", content, err, want)
		}
	}
}

func TestKindIsTakenAsUsersSpellIt(t *testing.T) {
	object := func(apiVersion, kind string) string {
		return `{"apiVersion":"` + apiVersion + `","kind":"` + kind + `","metadata":{"name":"a"}}`
	}
	content := list(object("apps/v1", "Deployment"), object("networking.k8s.io/v1", "Ingress"), object("networking.k8s.io/v1", "NetworkPolicy"), object("example.com/v1", "Gateway"))
	for name, want := range map[string]string{
		"Deployment": "Deployment", "deployments": "Deployment", "DEPLOYMENTS": "Deployment", "deployments.apps": "Deployment", "apps/v1/Deployment": "Deployment",
		"ingresses": "Ingress", "NetworkPolicies": "NetworkPolicy", "gateways": "Gateway",
	} {
		c, err := read(content, name)
		expect.NoError(t, err)
		expect.Equal(t, name, c.Kind.Kind, want)
	}
	if _, err := read(content, "pods"); err == nil || !strings.Contains(err.Error(), "choose one of these with -kind") {
		t.Errorf("got the error %v for a kind that is not there", err)
	}
}

func TestCustomKindsKeepTheirContent(t *testing.T) {
	c, err := read(widget, "")
	expect.NoError(t, err)
	value, err := c.Value(c.Dataset(Unstructured, 1), check.Stamp{})
	expect.NoError(t, err)
	if !slices.Equal(c.Shapes(), []Shape{Unstructured}) || !bytes.Contains(value, []byte(`"spec":{"size":9007199254740993}`)) {
		t.Errorf("got the shapes %v and the value %s", c.Shapes(), value)
	}
}

func TestCopiesOfASecretShareNoData(t *testing.T) {
	c, err := read(`{"apiVersion":"v1","kind":"Secret","metadata":{"name":"s"},"data":{"token":"MDEyMzQ1Njc4OQ=="}}`, "")
	expect.NoError(t, err)
	a, b := typed[*corev1.Secret](t, c, 0).Data["token"], typed[*corev1.Secret](t, c, 1).Data["token"]
	if len(a) != 10 || len(b) != 10 || bytes.Equal(a, b) || string(a) == "0123456789" {
		t.Errorf("got %q and %q, want two new values of 10 bytes", a, b)
	}
}

func TestOnlyInertKindsGoUnderKubeAPIServer(t *testing.T) {
	for content, want := range map[string]bool{
		mapA: true, widget: true,
		`{"apiVersion":"admissionregistration.k8s.io/v1","kind":"ValidatingWebhookConfiguration","metadata":{"name":"w"}}`: false,
	} {
		c, err := read(content, "")
		expect.NoError(t, err)
		if got := c.Dataset(c.Shapes()[0], 1).SuitsKubeAPIServer(); got != want {
			t.Errorf("%s: got %t", c.Kind.Kind, got)
		}
	}
}
