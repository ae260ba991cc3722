package cacher

import (
	"strings"
	"testing"
	"time"

	"github.com/spf13/pflag"
)

func parseFlags(t *testing.T, args ...string) *Options {
	t.Helper()
	o, fs := NewOptions(), pflag.NewFlagSet("", pflag.ContinueOnError)
	o.AddFlags(fs)
	if err := fs.Parse(args); err != nil {
		t.Fatal(err)
	}
	return o
}

func TestFlagsReachTheSettings(t *testing.T) {
	o := parseFlags(t, "--crowsnest-memory-budget=3Mi", "--crowsnest-max-watchers=7", "--crowsnest-max-fallback-scans=0",
		"--crowsnest-backfill-revisions=9", "--crowsnest-audit-interval=1h")
	s := newCacher([]Option{o.Option()}).settings
	if errs := o.Validate(); len(errs) > 0 || s.MemoryBudget != 3<<20 || s.MaxWatchers != 7 || s.MaxFallbackScans != 0 || s.BackfillRevisions != 9 || s.AuditInterval != time.Hour {
		t.Errorf("errors %v, settings %+v", errs, s)
	}
	if got, want := newCacher([]Option{parseFlags(t).Option()}).settings.MemoryBudget, newCacher(nil).settings.MemoryBudget; got != want {
		t.Errorf("without flags the budget is %d, want %d", got, want)
	}
}

func TestABadFlagNamesItself(t *testing.T) {
	for _, arg := range []string{
		"--crowsnest-memory-budget=512m", "--crowsnest-memory-budget=-1Gi", "--crowsnest-max-watchers=0",
		"--crowsnest-max-fallback-scans=-1", "--crowsnest-backfill-revisions=-1", "--crowsnest-audit-interval=-1s",
	} {
		flag, _, _ := strings.Cut(arg, "=")
		if errs := parseFlags(t, arg).Validate(); len(errs) != 1 || !strings.HasPrefix(errs[0].Error(), flag+" ") {
			t.Errorf("%s: %v", arg, errs)
		}
	}
}

func TestPackingIsOnUnlessTurnedOff(t *testing.T) {
	for name, c := range map[string]struct {
		option Option
		on     bool
	}{
		"no flag":         {parseFlags(t).Option(), true},
		"bare flag":       {parseFlags(t, "--crowsnest-packing").Option(), true},
		"hand-built":      {(&Options{MaxWatchers: 1}).Option(), true},
		"flag is false":   {parseFlags(t, "--crowsnest-packing=false").Option(), false},
		"option is false": {WithPacking(false), false},
	} {
		if on := !newCacher([]Option{c.option}).settings.Unpacked; on != c.on {
			t.Errorf("%s: packing is %v", name, on)
		}
	}
}
