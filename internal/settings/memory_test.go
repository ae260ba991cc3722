package settings

import (
	"math"
	"os"
	"path/filepath"
	"testing"
)

func TestDefaultBudget(t *testing.T) {
	const none = math.MaxInt64
	for _, c := range []struct{ goMemLimit, available, want int64 }{
		{1 << 30, 64 << 30, 256 << 20},
		{none, 1 << 30, 128 << 20},
		{none, 64 << 30, maxDefaultBudget},
		{none, none, maxDefaultBudget},
		{1 << 20, none, minDefaultBudget},
	} {
		if got := budgetFor(c.goMemLimit, c.available); got != c.want {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}

func TestReadLimit(t *testing.T) {
	path := filepath.Join(t.TempDir(), "limit")
	for text, want := range map[string]int64{"MemTotal:       2048 kB\nMemFree: 1 kB\n": 2 << 20, "max\n": math.MaxInt64} {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if got := readLimit(path, "MemTotal: %d kB", 1<<10); got != want {
			t.Errorf("%q: got %d, want %d", text, got, want)
		}
	}
}
