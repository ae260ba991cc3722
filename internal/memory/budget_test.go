package memory

import (
	"math"
	"testing"

	"github.com/KimMachineGun/automemlimit/memlimit"

	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestTheLevelAtWhichAllFit(t *testing.T) {
	for name, c := range map[string]struct {
		sizes []int64
		want  int64
	}{
		"nobody":            {nil, 100},
		"one":               {[]int64{500}, 100},
		"equals":            {[]int64{60, 60}, 50},
		"the largest alone": {[]int64{90, 1, 1, 18}, 80},
		"the two largest":   {[]int64{70, 10, 60}, 45},
		"room to spare":     {[]int64{10, 20}, 90},
	} {
		expect.Equal(t, name, level(c.sizes, 100), c.want)
	}
}

func holding(l *Budget, bytes int64) (a *Account) {
	a = l.Track(nil).Open(History, func(target int64) { a.Set(target) })
	a.Add(bytes)
	return a
}

func TestTheLargestHolderIsEvictedFrom(t *testing.T) {
	l := NewBudget(3200)
	idle, small, busy := holding(l, 3000), holding(l, 100), holding(l, 0)
	for range 100 {
		busy.Add(50)
		l.Enforce()
		expect.AtMost(t, "used", l.Used(), l.Limit())
	}
	expect.Equal(t, "the small holder", small.Bytes(), 100)
	expect.Equal(t, "the idle holder", idle.Bytes(), 1500)
	expect.Equal(t, "may grow to the level, and past it", [2]bool{small.MayGrow(900), small.MayGrow(1000)}, [2]bool{true, false})
}

func TestIncomingValuesTakeRoomButNeverAll(t *testing.T) {
	l := NewBudget(3200)
	history, incoming := holding(l, 3000), l.Track(nil).Open(Incoming, nil)
	expect.Equal(t, "may grow to a quarter, and past it", [2]bool{incoming.MayGrow(800), incoming.MayGrow(801)}, [2]bool{true, false})
	incoming.Add(800)
	l.Enforce()
	expect.Equal(t, "history beside read-ahead", history.Bytes(), 2300)
	incoming.Add(1 << 20)
	l.Enforce()
	expect.Equal(t, "history beside a huge revision", history.Bytes(), 800)
}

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
