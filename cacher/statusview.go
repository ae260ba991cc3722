package cacher

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crowsnest/crowsnest/internal/clients"
)

// StatusPath is where to mount StatusHandler. On the server's NonGoRestfulMux it lies behind the
// server's own authentication and authorization, as a non-resource URL.
const StatusPath = "/debug/crowsnest"

// StatusHandler serves Status as JSON. It serves tables for a terminal to a request that has the query
// format=text, or names text/plain first in its Accept header. It does no authorization of its own; see StatusPath.
func (c *Cacher) StatusHandler() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		header := w.Header()
		if req.Method != http.MethodGet && req.Method != http.MethodHead {
			header.Set("Allow", "GET, HEAD")
			http.Error(w, "the status view is read-only", http.StatusMethodNotAllowed)
			return
		}
		header.Set("Cache-Control", "no-store")
		// Clients chose some of the text, so no browser may take it for a page.
		header.Set("X-Content-Type-Options", "nosniff")
		// A write fails only if the client has left.
		if wantsText(req) {
			header.Set("Content-Type", "text/plain; charset=utf-8")
			_, _ = w.Write(statusText(c.Status()))
			return
		}
		header.Set("Content-Type", "application/json")
		encoder := json.NewEncoder(w)
		encoder.SetIndent("", "  ")
		_ = encoder.Encode(c.Status())
	})
}

func wantsText(req *http.Request) bool {
	if format := req.URL.Query().Get("format"); format != "" {
		return format == "text"
	}
	first, _, _ := strings.Cut(req.Header.Get("Accept"), ",")
	mediaType, _, _ := strings.Cut(first, ";")
	return strings.EqualFold(strings.TrimSpace(mediaType), "text/plain")
}

// statusText lays a Status out as tables. Text of any length stands in a table's last column.
func statusText(status Status) []byte {
	var text bytes.Buffer
	w := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, t := range []table{resourceTable(status.Resources), noteTable(status.Resources), memoryTable(status.Memory), clientTable(status)} {
		if len(t) == 0 {
			continue
		}
		if text.Len() > 0 {
			text.WriteByte('\n')
		}
		// A Buffer does not fail.
		for _, row := range t {
			_, _ = fmt.Fprintln(w, strings.Join(row, "\t"))
		}
		_ = w.Flush()
	}
	return text.Bytes()
}

// table is rows of printable cells, headings first.
type table [][]string

func resourceTable(resources []ResourceStatus) table {
	t := table{{"RESOURCE", "VERSION", "STATE", "SHARED", "OBJECTS", "ENTRIES", "WATCHERS", "LAGGING", "REBUILDS", "REVISION"}}
	for _, r := range resources {
		shared := "no"
		if r.ListsShared {
			shared = "yes"
		}
		t = append(t, []string{r.name(), cmp.Or(r.Version, "-"), string(r.State), shared, strconv.Itoa(r.Objects), byteCount(r.Memory.Entries),
			strconv.Itoa(r.Watchers), strconv.Itoa(r.LaggingWatchers), count(r.Rebuilds), count(r.Revision)})
	}
	return t
}

func (r ResourceStatus) name() string {
	return schema.GroupResource{Group: r.Group, Resource: r.Resource}.String()
}

// maxNamedResources is how many resources a note names before it counts the rest.
const maxNamedResources = 3

// noteTable gives each note once, since many hold for every resource. Trouble comes first.
func noteTable(resources []ResourceStatus) table {
	var notes []string
	names := map[string][]string{}
	for _, noteOf := range []func(ResourceStatus) (label, text string){
		func(r ResourceStatus) (string, string) { return string(r.State), r.Cause },
		func(r ResourceStatus) (string, string) {
			return fmt.Sprintf("%d unreadable", r.Unreadable), strings.Join(r.UnreadableKeys, ", ")
		},
		func(r ResourceStatus) (string, string) { return "Reduced", r.Reduced },
		func(r ResourceStatus) (string, string) { return "Not shared", r.WhyNotShared },
	} {
		for _, r := range resources {
			if label, text := noteOf(r); text != "" {
				// Causes quote keys, and what webhooks have answered.
				note := label + ": " + clients.Printable(text)
				if names[note] == nil {
					notes = append(notes, note)
				}
				names[note] = append(names[note], strings.TrimSuffix(r.name()+"/"+r.Version, "/"))
			}
		}
	}
	if len(notes) == 0 {
		return nil
	}
	t := table{{"RESOURCE", "NOTE"}}
	for _, note := range notes {
		named := names[note]
		switch n := len(named); {
		case n == len(resources) && n > 1:
			named = []string{"(all)"}
		case n > maxNamedResources+1:
			named = append(named[:maxNamedResources], fmt.Sprintf("(%d more)", n-maxNamedResources))
		}
		for _, name := range named {
			t = append(t, []string{name, note})
		}
	}
	return t
}

// memoryTable has the fields under their names in JSON, with the budget last.
func memoryTable(m MemoryStatus) table {
	t := table{{"MEMORY", "SIZE"}}
	for field, value := range reflect.ValueOf(m).Fields() {
		t = append(t, []string{strings.ToLower(field.Name), byteCount(value.Int())})
	}
	return slices.Concat(t[:1], t[2:], t[1:2])
}

func clientTable(status Status) table {
	if status.WhyNoClients != "" {
		return table{{"Clients are not counted: " + status.WhyNoClients + "."}}
	}
	t := table{{fmt.Sprintf("USER (LAST %d MIN)", clients.Minutes), "RESOURCE", "LISTS", "BYTES", "WATCHES", "REFUSALS", "USER AGENT"}}
	add := func(user, resource string, l ClientLoad, agent string) {
		t = append(t, []string{cmp.Or(user, "-"), resource, count(l.Lists), byteCount(l.Bytes), count(l.Watches), count(l.Refusals), cmp.Or(agent, "-")})
	}
	for _, c := range status.Clients {
		if len(c.Uses) != 1 || c.Uses[0].ClientLoad != c.ClientLoad {
			add(c.User, "(all)", c.ClientLoad, "(all)")
		}
		for _, use := range c.Uses {
			add(c.User, use.Resource, use.ClientLoad, use.UserAgent)
		}
	}
	return t
}

func count(n int64) string { return strconv.FormatInt(n, 10) }

func byteCount(n int64) string {
	if n < 1024 {
		return count(n) + "B"
	}
	size, units := float64(n)/1024, "KMGT"
	for size >= 1024 && len(units) > 1 {
		size, units = size/1024, units[1:]
	}
	return fmt.Sprintf("%.1f%ciB", size, units[0])
}
