// Bench measures Crowsnest beside the stock watch cache. README.md gives the method of each row.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"github.com/crowsnest/crowsnest/bench/internal/dataset"
	"github.com/crowsnest/crowsnest/bench/internal/report"
	"github.com/crowsnest/crowsnest/bench/internal/suite"
)

const minObjects, maxObjects = 100, 100_000

func main() {
	suite.RunIfChild()
	log.SetFlags(0)
	if err := run(); err != nil {
		log.Fatal("bench: ", err)
	}
}

func run() error {
	o := suite.Options{Rows: regexp.MustCompile(""), Shapes: dataset.Shapes, Contenders: report.Contenders}
	flag.Func("rows", "run only the rows whose ID matches this `regexp`", func(text string) (err error) {
		o.Rows, err = regexp.Compile(text)
		return err
	})
	subsetFlag("shapes", &o.Shapes)
	subsetFlag("contenders", &o.Contenders)
	flag.IntVar(&o.Objects, "objects", 10_000, "number of objects")
	flag.IntVar(&o.Repetitions, "repetitions", 3, "repetitions of each row")
	flag.IntVar(&o.CostlyRepetitions, "costly-repetitions", 1, "repetitions of the costly rows, of small objects and Secrets, and of uncached etcd and the limit; at most -repetitions")
	flag.BoolVar(&o.Extended, "extended", false, "add uncached etcd and the limit on unstructured objects, and stock in the slow-, growth- and huge- rows")
	flag.BoolVar(&o.Quick, "quick", false, "shrink watchers, writes and durations, to check validity only")
	flag.StringVar(&o.Out, "out", "bench/out", "`directory` of the results; a run replaces the figures that it takes, and keeps the rest")
	flag.StringVar(&o.Profiles, "profiles", "", "write a CPU and a heap profile of each measurement to this `directory`")
	render := flag.Bool("render", false, "measure nothing; write the table and the chart again from results.json")
	flag.Parse()

	switch {
	case flag.NArg() > 0:
		return fmt.Errorf("unexpected argument %q", flag.Arg(0))
	case o.Objects < minObjects || o.Objects > maxObjects:
		return fmt.Errorf("-objects must be from %d to %d", minObjects, maxObjects)
	case o.Repetitions < 1 || o.CostlyRepetitions < 1:
		return errors.New("-repetitions and -costly-repetitions must be at least 1")
	case *render:
		results, err := report.Load(o.Out)
		if err != nil {
			return err
		}
		fmt.Print(results.Markdown())
		return results.Save(o.Out)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	return suite.Run(ctx, o)
}

// subsetFlag defines a flag that narrows values to those that it lists.
func subsetFlag[T ~string](name string, values *[]T) {
	all := *values
	flag.Func(name, fmt.Sprintf("comma-separated `list` out of %v", all), func(text string) error {
		*values = nil
		for word := range strings.SplitSeq(text, ",") {
			if !slices.Contains(all, T(word)) {
				return fmt.Errorf("%q is not one of %v", word, all)
			}
			*values = append(*values, T(word))
		}
		return nil
	})
}
