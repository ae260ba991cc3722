package settings

import (
	"fmt"
	"math"
	"os"
	"runtime/debug"
)

const (
	minDefaultBudget = 16 << 20
	maxDefaultBudget = 2 << 30
)

func defaultMemoryBudget() int64 {
	available := min(
		readLimit("/sys/fs/cgroup/memory.max", "%d", 1),
		readLimit("/sys/fs/cgroup/memory/memory.limit_in_bytes", "%d", 1),
		readLimit("/proc/meminfo", "MemTotal: %d kB", 1<<10),
	)
	return budgetFor(debug.SetMemoryLimit(-1), available)
}

// budgetFor takes math.MaxInt64 for "no limit". Without GOMEMLIMIT the heap grows to twice
// its live size, so the share of the container or machine is half as large.
func budgetFor(goMemLimit, available int64) int64 {
	budget := available / 8
	if goMemLimit != math.MaxInt64 {
		budget = goMemLimit / 4
	}
	return min(max(budget, minDefaultBudget), maxDefaultBudget)
}

// readLimit returns math.MaxInt64 when the file is missing or states no number.
func readLimit(path, format string, unit int64) int64 {
	text, err := os.ReadFile(path)
	if err != nil {
		return math.MaxInt64
	}
	var n int64
	if _, err := fmt.Sscanf(string(text), format, &n); err != nil {
		return math.MaxInt64
	}
	return n * unit
}
