package cacher

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/spf13/pflag"

	"github.com/crowsnest/crowsnest/internal/expect"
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
	s := cacherWith(t, o.Option()).settings
	if errs := o.Validate(); len(errs) > 0 || s.MemoryBudget != 3<<20 || s.MaxWatchers != 7 || s.MaxFallbackScans != 0 || s.BackfillRevisions != 9 || s.AuditInterval != time.Hour {
		t.Errorf("errors %v, settings %+v", errs, s)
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

func TestABudgetInGosUnitsIsExplained(t *testing.T) {
	fs := pflag.NewFlagSet("", pflag.ContinueOnError)
	NewOptions().AddFlags(fs)
	expect.Equal(t, "the error", fmt.Sprint(fs.Parse([]string{"--crowsnest-memory-budget=600MiB"})),
		`invalid argument "600MiB" for "--crowsnest-memory-budget" flag: must be a number of bytes with a unit as in a Pod's resources, such as 600Mi or 2Gi, and no B`)
}

func TestPackingIsOnUnlessTurnedOff(t *testing.T) {
	for name, c := range map[string]struct {
		option Option
		on     bool
	}{
		"no flag":         {parseFlags(t).Option(), true},
		"bare flag":       {parseFlags(t, "--crowsnest-packing").Option(), true},
		"flag is false":   {parseFlags(t, "--crowsnest-packing=false").Option(), false},
		"option is false": {WithPacking(false), false},
	} {
		if on := cacherWith(t, c.option).settings.Packing; on != c.on {
			t.Errorf("%s: packing is %v", name, on)
		}
	}
}

func cacherWith(t *testing.T, opts ...Option) *Cacher {
	t.Helper()
	c, err := New(opts...)
	expect.NoError(t, err)
	return c
}

func TestCachersShareTheDefaultBudgetOnly(t *testing.T) {
	first := cacherWith(t).budget
	expect.Equal(t, "with the default", cacherWith(t, parseFlags(t).Option()).budget == first, true)
	expect.Equal(t, "with one as large", cacherWith(t, WithMemoryBudget(first.Limit())).budget == first, false)
}
