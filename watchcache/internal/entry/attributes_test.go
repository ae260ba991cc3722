package entry

import (
	"fmt"
	"strings"
	"testing"

	"github.com/crowsnest/crowsnest/internal/memory"
)

func TestALabelIsFoundWithoutReadingTheOthers(t *testing.T) {
	for _, n := range []int{0, 1, maxScanned, maxScanned + 1, 10_000} {
		set := map[string]string{}
		for i := range n {
			set[fmt.Sprint("a", i)] = fmt.Sprint(i)
		}
		if n > 0 {
			set["a0"] = strings.Repeat("long", 100)
		}
		a := attributes{key: "/things/ns/name", names: newNameTable(memory.NewBudget(1).Track(nil).Open(memory.Entries, nil))}
		a.set = string(appendAttributes([]byte("before"), set, a.key, a.names)[len("before"):])
		for _, name := range []string{"", "a", "a00", "b"} {
			if value, ok := a.Lookup(name); ok {
				t.Errorf("%d labels: found %q=%q", n, name, value)
			}
		}
		for name, want := range set {
			if got, ok := a.Lookup(name); !ok || got != want {
				t.Fatalf("%d labels: %s is %q, want %q", n, name, got, want)
			}
			if read := len(a.near(name)); n > maxScanned && read > len(name)+len(want)+3 {
				t.Fatalf("%d labels: read %d bytes for %s", n, read, name)
			}
		}
	}
}
