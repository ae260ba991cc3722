// Bench measures Crowsnest beside the stock watch cache. docs/performance.md gives the method of each row.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"hash/crc32"
	"log"
	"os"
	"os/signal"
	"path/filepath"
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
	flag.IntVar(&o.Repetitions, "repetitions", 2, "repetitions of each row")
	flag.IntVar(&o.CostlyRepetitions, "costly-repetitions", 1, "repetitions of the costly rows and shapes, and of uncached etcd and the limit; at most -repetitions")
	flag.BoolVar(&o.Extended, "extended", false, "add uncached etcd and the limit on unstructured objects, and stock in the slow- and growth- rows")
	flag.BoolVar(&o.Quick, "quick", false, "shrink watchers, writes and durations, to check validity only")
	flag.StringVar(&o.Out, "out", "bench/out", "`directory` of the results; a run replaces the figures that it takes, and keeps the rest")
	flag.StringVar(&o.Profiles, "profiles", "", "write a CPU and a heap profile of each measurement to this `directory`")
	flag.StringVar(&o.APIServer, "apiserver", "bin/crowsnest-apiserver", "`path` of the server that the kube- and scale- rows run")
	from := flag.String("from", "", "measure copies of the objects in this `file`, the output of kubectl get -o json or -o yaml, and say what Crowsnest would save")
	kind := flag.String("kind", "", "the `kind` to take from that file, if it holds several")
	publish := flag.String("publish", "", "measure nothing; put the tables from results.json into this Markdown `page`, and the chart beside it")
	render := flag.Bool("render", false, "measure nothing; write the table and the chart again from results.json")
	flag.Parse()

	switch {
	case flag.NArg() > 0:
		return fmt.Errorf("unexpected argument %q", flag.Arg(0))
	case o.Objects < minObjects || o.Objects > maxObjects:
		return fmt.Errorf("-objects must be from %d to %d", minObjects, maxObjects)
	case o.Repetitions < 1 || o.CostlyRepetitions < 1:
		return errors.New("-repetitions and -costly-repetitions must be at least 1")
	case *kind != "" && *from == "":
		return errors.New("-kind needs -from")
	case *render, *publish != "":
		results, err := report.Load(o.Out)
		if err != nil {
			return err
		}
		if *publish != "" {
			return results.Publish(*publish)
		}
		fmt.Print(results.Markdown())
		return results.Save(o.Out)
	}
	var err error
	if *from == "" {
		o.Corpus, err = dataset.Builtin()
	} else {
		err = useFile(&o, *from, *kind)
	}
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	return suite.Run(ctx, o)
}

// useFile takes the objects from a user's file. What no flag has set then defaults to one short run
// of the objects as their cluster stores them, with results of its own.
func useFile(o *suite.Options, path, kind string) (err error) {
	if o.Corpus, err = dataset.Read(path, kind); err != nil {
		return err
	}
	given := map[string]bool{}
	flag.Visit(func(f *flag.Flag) { given[f.Name] = true })
	if !given["rows"] {
		o.Rows = regexp.MustCompile(suite.SavingsRows)
	}
	if !given["shapes"] {
		o.Shapes = o.Corpus.Shapes()[:1]
	}
	if !given["contenders"] {
		o.Contenders = []report.Contender{report.Stock, report.Crowsnest}
	}
	if !given["repetitions"] {
		o.Repetitions = 1
	}
	if !given["out"] {
		o.Out = filepath.Join(o.Out, fmt.Sprintf("%s-%d-%08x", strings.ToLower(o.Corpus.Kind.Kind), o.Objects, crc32.ChecksumIEEE([]byte(o.Corpus.Source))))
	}
	for _, shape := range o.Shapes {
		if !slices.Contains(o.Corpus.Shapes(), shape) {
			return fmt.Errorf("objects of kind %s cannot take the shape %s, only %v", o.Corpus.Kind.Kind, shape, o.Corpus.Shapes())
		}
	}
	return nil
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
