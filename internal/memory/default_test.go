package memory

import (
	"math"
	"testing"

	"github.com/KimMachineGun/automemlimit/memlimit"
)

func TestDefaultBudget(t *testing.T) {
	const none = math.MaxInt64
	for _, c := range []struct{ goMemLimit, available, want int64 }{
		{1 << 30, 64 << 30, 256 << 20},
		{1 << 30, 1 << 30, 256 << 20},
		{8 << 30, 1 << 30, 128 << 20},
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

func TestTheLowestLimitCounts(t *testing.T) {
	none := func() (uint64, error) { return 0, memlimit.ErrNoLimit }
	if got := lowestLimit(memlimit.Limit(8), none, memlimit.Limit(4), memlimit.Limit(math.MaxUint64)); got != 4 {
		t.Errorf("got %d", got)
	}
	if got := lowestLimit(none); got != math.MaxInt64 {
		t.Errorf("without any limit, got %d", got)
	}
}
