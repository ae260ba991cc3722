package dropin

import (
	"fmt"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crowsnest/crowsnest/integration/testenv"
)

// A Table frame depends on when and for whom it was made, so it is the one kind that must not be shared.
func TestTableWatchesGetNoOldFrames(t *testing.T) {
	t.Parallel()
	s := startPods(t, crowsnest, testenv.StartEtcd(t).Transport()).filled(t)
	before := s.must(t, get(allPods)).revision(t)
	for _, name := range []string{"x", "y", "z"} {
		s.must(t, put(newPod("a", name, 0)))
	}
	open := func(query string) *stream {
		r := get(allPods + "?watch=true&" + query)
		r.accept = asTable
		return s.watch(t, r)
	}
	expectRow := func(w *stream, name string, headers bool) {
		t.Helper()
		table := objectOf[metav1.Table](t, w.next(t))
		if got, want := fmt.Sprint(table.Rows[0].Cells), fmt.Sprint([]any{name, "", s.age.Load()}); got != want {
			t.Errorf("cells: got %s, want %s", got, want)
		}
		if got := len(table.ColumnDefinitions) > 0; got != headers {
			t.Errorf("headers with %s: got %t, want %t", name, got, headers)
		}
	}

	// Each client starts on an object that others have had, as their first event or as a later one.
	var watches []*stream
	for _, client := range []struct {
		query string
		names []string
	}{
		{"", []string{"x", "y", "z"}},
		{"", []string{"x", "y", "z"}},
		{fmt.Sprint("resourceVersion=", before), []string{"x", "y", "z"}},
		{fmt.Sprint("resourceVersion=", before+1), []string{"y", "z"}},
		{"fieldSelector=metadata.name!%3Dx", []string{"y", "z"}},
	} {
		s.age.Add(1)
		w := open(client.query)
		for i, name := range client.names {
			expectRow(w, name, i == 0)
		}
		watches = append(watches, w)
	}

	newcomer := open(fmt.Sprint("resourceVersion=", before+3))
	s.age.Add(1)
	s.must(t, put(newPod("a", "live", 0)))
	expectRow(newcomer, "live", true)
	for _, w := range watches {
		expectRow(w, "live", false)
	}
}
