package check

import (
	"slices"
	"strings"
	"testing"
)

func TestTallyCatchesWrongDeliveries(t *testing.T) {
	a, b, c := Stamp{0, 10}, Stamp{1, 11}, Stamp{2, 12}
	want := TallyOf(a, b, c)
	for name, tc := range map[string]struct {
		got                      Tally
		objects, versions, order bool
	}{
		"right":               {TallyOf(a, b, c), true, true, true},
		"reordered":           {TallyOf(b, a, c), true, true, false},
		"stale":               {TallyOf(a, Stamp{1, 9}, c), true, false, false},
		"versions exchanged":  {TallyOf(Stamp{0, 11}, Stamp{1, 10}, c), true, false, false},
		"dropped":             {TallyOf(a, c), false, false, false},
		"doubled":             {TallyOf(a, b, b, c), false, false, false},
		"dropped and doubled": {TallyOf(b, b, b), false, false, false},
	} {
		got := []bool{tc.got.SameObjects(want) == nil, tc.got.SameVersions(want) == nil, tc.got.SameOrder(want) == nil}
		if expected := []bool{tc.objects, tc.versions, tc.order}; !slices.Equal(got, expected) {
			t.Errorf("%s: same objects, versions, order = %v, want %v", name, got, expected)
		}
	}
}

func TestScannerIgnoresWhereWritesAreCut(t *testing.T) {
	stamps := []Stamp{{0, 1}, {0xabcdef, 1 << 62}, {7, 0xfedcba9876543210 >> 1}}
	stream := []byte(stamps[0].String() + stamps[1].String() + strings.Repeat("~", 600) + stamps[2].String() +
		`{"k8s.io/initial-events-end":"true"}`)
	for size := 1; size <= len(stream); size++ {
		var s Scanner
		for chunk := range slices.Chunk(stream, size) {
			if s.Synced() && s.Tally.Count < len(stamps) {
				t.Fatalf("writes of %d bytes: synced before the bookmark", size)
			}
			_, _ = s.Write(chunk)
		}
		if err := s.Tally.SameOrder(TallyOf(stamps...)); err != nil || !s.Synced() {
			t.Fatalf("writes of %d bytes: synced = %t, error = %v", size, s.Synced(), err)
		}
	}
}

func TestReplaceKeepsTheRest(t *testing.T) {
	data := []byte("before" + Stamp{1, 2}.String() + "after")
	want := Stamp{3, 4}
	want.Replace(data)
	if got, rest, _ := Cut(data); got != want || string(rest) != "after" {
		t.Errorf("got %v followed by %q", got, rest)
	}
}
