package cacher

import (
	"bytes"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"k8s.io/apimachinery/pkg/api/resource"
)

// table is rows of printable cells. Text of any length stands in the last column.
type table [][]string

// statusText lays a Status out for a terminal. Unless all is set, it leaves out the resources that are small
// and well, and the lighter clients.
func statusText(status Status, all bool, now time.Time) []byte {
	resources := mergeStores(status.Resources)
	tables := []table{summaryTable(status, resources, now)}
	if all {
		tables = append(tables, resourceTable(resources, now), noteTable(status.Resources, true), memoryTable(status.Memory), clientUseTable(status))
	} else {
		shown, clients := notable(resources), status.Clients[:min(len(status.Clients), maxBriefClients)]
		tables = append(tables, resourceTable(shown, now), noteTable(status.Resources, false), clientTable(clients, status.WhyNoClients),
			leftOut(len(resources)-len(shown), len(status.Clients) > len(clients)))
	}

	var text bytes.Buffer
	w := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, t := range tables {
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

// summaryTable takes the resources with their stores merged.
func summaryTable(status Status, resources []ResourceStatus, now time.Time) table {
	s := status.Summary
	t := table{
		{"Health:", healthLine(s, resources)},
		{"Cached:", fmt.Sprintf("%s, stored in %s and held in %s. Beside them, %s of a budget of %s is used.",
			plural(s.Objects, "object"), byteCount(s.StoredBytes), byteCount(s.HeldBytes), byteCount(status.Memory.budgeted()), byteCount(status.Memory.Budget))},
	}
	var uncached []string
	for _, r := range resources {
		if r.State == StateUncached {
			uncached = append(uncached, r.name()+": "+r.objectCount(now))
		}
	}
	if len(uncached) > 0 {
		t = append(t, []string{"Uncached:", strings.Join(firstFew(uncached), ", ") + "."})
	}
	return append(t, []string{"Process:", processLine(s.Process)}, []string{"Limits:", limitsLine(s.Process)}, []string{"Would fit:", adviceLine(s.Advice, resources)})
}

func healthLine(s Summary, resources []ResourceStatus) string {
	line := fmt.Sprintf("OK. %d of %s ready.", s.Caches, plural(int64(s.Caches), "cache"))
	if !s.Healthy {
		line = "NOT OK. " + strings.Join(s.Problems, "; ") + "."
	}
	var rebuilds int64
	for _, r := range resources {
		rebuilds += r.Rebuilds
	}
	if rebuilds > 0 {
		line += " " + plural(rebuilds, "rebuild") + " since the start."
	}
	if slices.ContainsFunc(resources, func(r ResourceStatus) bool { return r.Reduced != "" }) {
		line += " Some run in a reduced mode: see the notes."
	}
	return line
}

func processLine(p ProcessMemory) string {
	line := fmt.Sprintf("%s in use, and %s at the peak. Go has %s with its garbage", byteCount(p.InUse), byteCount(p.PeakInUse), byteCount(p.Runtime))
	if p.Resident > 0 {
		line += fmt.Sprintf(", and %s is resident", byteCount(p.Resident))
	}
	return line + "."
}

func limitsLine(p ProcessMemory) string {
	goLimit, container := "GOMEMLIMIT is not set.", "No container limit was found."
	if p.GoMemLimit > 0 {
		goLimit = fmt.Sprintf("GOMEMLIMIT is %s, and Go has %d%% of that.", byteCount(p.GoMemLimit), 100*p.Runtime/p.GoMemLimit)
	}
	if p.ContainerLimit > 0 {
		container = fmt.Sprintf("The container's limit is %s, and %d%% of that is resident.", byteCount(p.ContainerLimit), 100*p.Resident/p.ContainerLimit)
		if p.GoMemLimit > p.ContainerLimit {
			container += " GOMEMLIMIT is above it, and so protects nothing."
		}
	}
	return goLimit + " " + container
}

// adviceLine writes each limit as its setting takes it.
func adviceLine(a MemoryAdvice, resources []ResourceStatus) string {
	line := fmt.Sprintf("GOMEMLIMIT=%dMiB in a container of %dMi, for the load seen so far and a full budget of %s.",
		a.GoMemLimit>>20, a.ContainerLimit>>20, resource.NewQuantity(a.Budget, resource.BinarySI))
	if slices.ContainsFunc(resources, func(r ResourceStatus) bool { return r.State == StateFilling }) {
		line += " Caches that are still filling will need more."
	}
	return line
}

// leftOut does not count the users, as a Status has only the heaviest.
func leftOut(resources int, users bool) table {
	var parts []string
	if resources > 0 {
		parts = append(parts, plural(int64(resources), "healthy resource"))
	}
	if users {
		parts = append(parts, "lighter users")
	}
	line := "For all details, ask for ?format=text&all=true"
	if len(parts) > 0 {
		line = "Not shown: " + strings.Join(parts, " and ") + ". " + line
	}
	return table{{line}}
}

func count(n int64) string { return strconv.FormatInt(n, 10) }

func plural(n int64, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return count(n) + " " + noun
}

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
