package suite

import (
	"fmt"
	"strings"

	"github.com/crowsnest/crowsnest/bench/internal/dataset"
	"github.com/crowsnest/crowsnest/bench/internal/report"
)

// SavingsRows matches the rows that are taken of a user's objects, unless others are asked for.
const SavingsRows = `^(heap-fill|heap-updated|kube-.*)$`

// memoryHint tells users of the answer that needs no kube-apiserver.
const memoryHint = "This takes a few minutes. For the cache's memory alone, in seconds, run make bench-memory with the same BENCH."

// savings tells users in words what the results mean for their objects.
func savings(results *report.Results, corpus *dataset.Corpus) string {
	var b strings.Builder
	shape := corpus.Shapes()[0]
	fmt.Fprintf(&b, "With %d objects like yours (%s), Crowsnest in place of the stock cache:\n", results.Setup.Objects, corpus.Kind.Kind)
	lines := 0
	for _, line := range []struct{ id, what string }{
		{"heap-fill", "of heap in the cache at rest"},
		{"heap-updated", "of heap in the cache after a write to each object"},
		{"kube-rss", "of kube-apiserver's peak memory while clients list them"},
		{"kube-lists", "of CPU when 5 clients list them"},
		{"kube-watchlists", "of CPU when 5 informers start"},
		{"kube-table", "of CPU for each Table of them, as kubectl get asks for"},
		{"kube-first", "of CPU for the first list after a start"},
		{"kube-first-watchlist", "of CPU for the first informer after a start"},
		{"kube-first-table", "of CPU for the first Table after a start"},
	} {
		row := results.Find(line.id, string(shape))
		stock, haveStock := row.Series[report.Stock].Median()
		ours, haveOurs := row.Series[report.Crowsnest].Median()
		if !haveStock || !haveOurs {
			continue
		}
		change := "saves " + row.Unit.Format(stock-ours)
		if ours > stock {
			change = "costs a further " + row.Unit.Format(ours-stock)
		}
		fmt.Fprintf(&b, "- %s %s (%s instead of %s)\n", change, line.what, row.Unit.Format(ours), row.Unit.Format(stock))
		lines++
	}
	if lines == 0 {
		return ""
	}

	if copies := results.Setup.Objects / corpus.Samples(); copies > 1 {
		fmt.Fprintf(&b, "Each of your objects was copied about %d times. If the rest of yours are less alike than replicas, expect to save less.\n", copies)
	} else if corpus.Samples() > results.Setup.Objects {
		fmt.Fprintf(&b, "These are the first %d of your %d objects; -objects takes more.\n", results.Setup.Objects, corpus.Samples())
	}
	if !corpus.Managed {
		b.WriteString("Your objects have no managed fields, which the server stores but kubectl hides: add --show-managed-fields for truer figures.\n")
	}
	if !corpus.Dataset(shape, 0).SuitsKubeAPIServer() {
		fmt.Fprintf(&b, "Only the cache was measured: the benchmark does not put objects of kind %s under a real kube-apiserver.\n", corpus.Kind.Kind)
	}
	return b.String()
}
