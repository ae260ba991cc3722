package dataset

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
)

// A template is a sample's JSON, cut where copies differ.
type template struct {
	// stem starts the names of its copies.
	stem string
	// owner is equal for samples that are replicas of each other, and so their copies stay replicas.
	owner uint64
	parts []part
}

// A part yields a piece of one replica's JSON.
type part func(replica) string

func literal(text string) part { return func(replica) string { return text } }

func newTemplate(sample *unstructured.Unstructured) (template, error) {
	marked, t, err := mark(sample)
	if err != nil {
		return t, err
	}
	encoded, err := json.Marshal(marked)
	if err != nil {
		return t, err
	}
	text := string(encoded)
	// Managed fields name a Pod's address inside a key.
	if address, _, _ := unstructured.NestedString(sample.Object, "status", "podIP"); address != "" {
		text = strings.ReplaceAll(text, `{\"ip\":\"`+address+`\"}`, `{\"ip\":\"`+podIPMark+`\"}`)
	}

	done := 0
	for _, match := range variable.FindAllStringSubmatchIndex(text, -1) {
		rule := 0
		for match[2+2*rule] < 0 {
			rule++
		}
		t.parts = append(t.parts, literal(text[done:match[0]]), rules[rule].vary(text[match[0]:match[1]]))
		done = match[1]
	}
	t.parts = append(t.parts, literal(text[done:]))
	return t, nil
}

// rules say how text varies wherever it occurs. Equal text in one sample stays equal in a copy.
var rules = []struct {
	pattern string
	vary    func(text string) part
}{
	{`@@[a-zA-Z]+@@`, func(text string) part {
		if p := marks[text]; p != nil {
			return p
		}
		return literal(text)
	}},
	{`@@bytes:\d{1,7}:\d+@@`, func(text string) part {
		n, _ := strconv.Atoi(strings.Split(text, ":")[1])
		return func(r replica) string { return base64.StdEncoding.EncodeToString(r.own(text).bytes(n)) }
	}},
	// Any UID but the object's own, such as its owner's.
	{`\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b`, func(text string) part {
		return func(r replica) string { return r.shared(text).uid() }
	}},
	// A container's ID.
	{`://[0-9a-f]{64}\b`, func(text string) part {
		return func(r replica) string { return "://" + r.own(text).hex(64) }
	}},
	// A digest or a checksum.
	{`\b[0-9a-f]{32,}\b`, func(text string) part {
		return func(r replica) string { return r.shared(text).hex(len(text)) }
	}},
	{`kube-api-access-[a-z0-9]{5}\b`, func(text string) part {
		return func(r replica) string { return "kube-api-access-" + r.own(text).word(5) }
	}},
	// A whole string that is a private address.
	{`"(?:10|172|192)(?:\.\d{1,3}){3}"`, func(text string) part {
		return func(r replica) string {
			n := r.own(text)
			return fmt.Sprintf(`"10.%d.%d.%d"`, n.IntN(256), n.IntN(256), n.IntN(256))
		}
	}},
	{`\b20\d\d-\d\d-\d\dT\d\d:\d\d:\d\d`, func(text string) part {
		const layout = "2006-01-02T15:04:05"
		at, err := time.Parse(layout, text)
		if err != nil {
			return literal(text)
		}
		return func(r replica) string {
			return at.Add(r.age() + time.Duration(r.own(text).IntN(3))*time.Second).Format(layout)
		}
	}},
}

// variable has one group for each rule.
var variable = func() *regexp.Regexp {
	var groups []string
	for _, rule := range rules {
		groups = append(groups, "("+rule.pattern+")")
	}
	return regexp.MustCompile(strings.Join(groups, "|"))
}()
