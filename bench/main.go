// Bench measures Crowsnest beside the stock watch cache. method.md gives the method of each row.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"hash/crc32"
	"io"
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

const (
	maxObjects = 100_000
	// fullTables is where -publish puts every row.
	fullTables = "bench/results.md"
)

func main() {
	suite.RunIfChild()
	log.SetFlags(0)
	if err := run(os.Args[1:], os.Stdin, os.Stdout); err != nil {
		log.Fatal("bench: ", err)
	}
}

func run(args []string, stdin io.Reader, stdout io.Writer) error {
	o := suite.Options{Rows: regexp.MustCompile(""), Shapes: dataset.Shapes, Contenders: report.Contenders}
	flags := flag.NewFlagSet("bench", flag.ExitOnError)
	flags.Func("rows", "run only the rows whose ID matches this `regexp`", func(text string) (err error) {
		o.Rows, err = regexp.Compile(text)
		return err
	})
	subsetFlag(flags, "shapes", &o.Shapes)
	subsetFlag(flags, "contenders", &o.Contenders)
	flags.IntVar(&o.Objects, "objects", report.PublishedObjects, "number of objects")
	flags.IntVar(&o.Repetitions, "repetitions", 0, "repetitions of each row (default: one; without -quick or -from, a second of the noisy rows as time allows)")
	flags.BoolVar(&o.Extended, "extended", false, "add the shapes that a plain run leaves out of some rows; -rows, -shapes and -from imply it")
	flags.BoolVar(&o.Quick, "quick", false, "shrink watchers, writes and durations, to check validity only")
	flags.StringVar(&o.Out, "out", "bench/out", "`directory` of the results; a run replaces the figures that it takes, and keeps the rest")
	flags.StringVar(&o.Profiles, "profiles", "", "write a CPU and a heap profile of each measurement to this `directory`")
	flags.StringVar(&o.APIServer, "apiserver", "bin/crowsnest-apiserver", "`path` of the server that the cluster-, kube- and worst- rows run")
	from := flags.String("from", "", "measure copies of the objects in this `file`, the output of kubectl get -o json or -o yaml, and say what Crowsnest would save; - is standard input")
	kind := flags.String("kind", "", "the `kind` to take from that file, if it holds several")
	publish := flags.String("publish", "", "measure nothing; put the last results' short table into this Markdown `page`, the chart beside it, and the full tables into "+fullTables)
	if err := flags.Parse(args); err != nil {
		return err
	}

	switch {
	case flags.NArg() > 0:
		return fmt.Errorf("unexpected argument %q", flags.Arg(0))
	case o.Objects < 1 || o.Objects > maxObjects:
		return fmt.Errorf("-objects must be from 1 to %d", maxObjects)
	case o.Repetitions < 0:
		return errors.New("-repetitions must not be negative")
	case *kind != "" && *from == "":
		return errors.New("-kind needs -from")
	case *publish != "":
		results, err := report.Load(o.Out)
		if err != nil {
			return err
		}
		return results.Publish(*publish, fullTables)
	}
	given := map[string]bool{}
	flags.Visit(func(f *flag.Flag) { given[f.Name] = true })
	o.Extended = o.Extended || given["rows"] || given["shapes"] || *from != ""
	if o.Repetitions == 0 && (o.Quick || *from != "") {
		o.Repetitions = 1
	}
	var err error
	if o.Corpus, err = readCorpus(*from, *kind, stdin); err != nil {
		return err
	}
	if *from != "" {
		if err := fitToUsersObjects(&o, given); err != nil {
			return err
		}
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	return suite.Run(ctx, o, stdout)
}

func readCorpus(path, kind string, stdin io.Reader) (*dataset.Corpus, error) {
	switch path {
	case "":
		return dataset.Builtin()
	case "-":
		return dataset.Read(stdin, "standard input", kind)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	return dataset.Read(file, filepath.Base(path), kind)
}

// fitToUsersObjects makes what no flag has set default to one short run of the objects as their
// cluster stores them, with results of its own.
func fitToUsersObjects(o *suite.Options, given map[string]bool) error {
	if !given["rows"] {
		o.Rows = regexp.MustCompile(suite.SavingsRows)
	}
	if !given["shapes"] {
		o.Shapes = o.Corpus.Shapes()[:1]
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
func subsetFlag[T ~string](flags *flag.FlagSet, name string, values *[]T) {
	all := *values
	flags.Func(name, fmt.Sprintf("comma-separated `list` out of %v", all), func(text string) error {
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
