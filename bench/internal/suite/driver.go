package suite

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/version"

	"github.com/crowsnest/crowsnest/bench/internal/report"
)

// Run takes the selected figures, saves them after every contender process, and prints them at the end.
// A process that fails voids its own figures only, but makes Run fail once all the others are taken.
func Run(ctx context.Context, o Options, stdout io.Writer) error {
	rounds := o.plan()
	if len(rounds) == 0 {
		return errors.New("no row matches the given rows, shapes and contenders")
	}
	whole := slices.ContainsFunc(rounds, func(r round) bool { return r[0].scenario.whole })
	if whole && o.Corpus.Source != "" {
		log.Print(memoryHint)
	}
	if err := o.checkFeasible(whole); err != nil {
		return err
	}
	results, err := o.openResults()
	if err != nil {
		return err
	}
	logs, err := os.Create(filepath.Join(o.Out, "processes.log"))
	if err != nil {
		return err
	}
	defer func() { _ = logs.Close() }()
	etcd, stopEtcd, err := startEtcd(ctx, logs)
	if err != nil {
		return fmt.Errorf("starting etcd: %w; see %s", err, logs.Name())
	}
	defer stopEtcd()
	outside, err := newOutside(ctx, etcd, o.Corpus)
	if err != nil {
		return err
	}
	defer func() { _ = outside.etcd.Close() }()

	start, failures := time.Now(), 0
	taken := recorder{results: results, stamp: start.UTC().Format(time.RFC3339) + " " + sourceRevision(), series: map[seriesKey]report.Series{}}
	todo := schedule{planned: rounds, repeats: o.Repetitions == 0}
	for r := todo.next(0); r != nil; r = todo.next(time.Since(start)) {
		begun, failed := time.Now(), round{}
		for _, job := range r {
			log.Printf("[%s, then %d planned] %s: %s, %s, repetition %d", time.Since(start).Round(time.Second), len(todo.planned),
				sections[job.Section].title, job.Dataset.Shape, job.Contender, job.Repetition+1)
			job.Etcd = etcd
			figures, err := outside.serve(job, logs)
			if ctx.Err() != nil {
				return ctx.Err()
			}
			if err != nil {
				failed = append(failed, job)
				log.Printf("    VOID: %v", err)
			}
			taken.add(job, figures, err)
			if err := results.Save(o.Out); err != nil {
				return err
			}
		}
		failures += len(failed)
		todo.done(r, failed, time.Since(begun))
	}
	log.Printf("Finished in %s", time.Since(start).Round(time.Second))
	text := results.Markdown()
	if o.Corpus.Source != "" {
		text += "\n" + savings(results, o.Corpus)
	}
	_, err = io.WriteString(stdout, text)
	if failures > 0 {
		return fmt.Errorf("%d of the processes failed, and the figures of the others are saved; see %s", failures, logs.Name())
	}
	return err
}

// A recorder gathers the repetitions of one run, which replace those of any earlier run in results.
type recorder struct {
	results *report.Results
	stamp   string
	series  map[seriesKey]report.Series
}

type seriesKey struct {
	id, shape string
	contender report.Contender
}

// add takes a job's figures, or the failure that voids them. Those of other repetitions stand.
func (r recorder) add(job Job, figures map[string]Figure, failure error) {
	for _, row := range job.rows {
		key := seriesKey{row.ID, row.Shape, job.Contender}
		series := r.series[key]
		series.Taken = r.stamp
		if failure != nil {
			series.Void = failure.Error()
		} else {
			series.Values, series.Detail = append(series.Values, figures[row.ID].Value), figures[row.ID].Detail
		}
		r.series[key] = series
		r.results.Set(row, job.Contender, series)
	}
}

// maxStoredBytes bounds the JSON made from a user's file. Stock needs many times as much memory to list it.
const maxStoredBytes = 250_000_000

// checkFeasible finds, before any work is done, what would make the run fail late.
func (o Options) checkFeasible(wholeServer bool) error {
	if wholeServer {
		if _, err := exec.LookPath(o.APIServer); err != nil {
			return fmt.Errorf("%w; make crowsnest-apiserver builds it", err)
		}
	}
	if o.Corpus.Source == "" {
		return nil
	}
	if size := o.Corpus.MeanBytes(); size*o.Objects > maxStoredBytes {
		return fmt.Errorf("%d objects of %d bytes are too many to measure: pass -objects %d or fewer", o.Objects, size, maxStoredBytes/size)
	}
	return nil
}

// openResults continues the results in the output directory, if it holds any.
func (o Options) openResults() (*report.Results, error) {
	for _, dir := range []string{o.Out, filepath.Clean(o.Profiles)} {
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return nil, err
		}
	}
	setup := report.Setup{Objects: o.Objects, Source: o.Corpus.Source, Quick: o.Quick, Hardware: hardware(), Versions: versions()}
	results, err := report.Load(o.Out)
	switch {
	case errors.Is(err, fs.ErrNotExist), o.Quick && err == nil && results.Setup.Quick:
		return &report.Results{Setup: setup}, nil
	case err == nil && results.Setup != setup:
		return nil, fmt.Errorf("%s holds results of another setup (%+v): remove them, or choose another directory with -out", o.Out, results.Setup)
	}
	return results, err
}

func hardware() string {
	memory, _ := procBytes("/proc/meminfo", "MemTotal")
	model, _ := procField("/proc/cpuinfo", "model name")
	return fmt.Sprintf("%d cores of %s, %.0f GiB, %s/%s", runtime.NumCPU(), model, memory/(1<<30), runtime.GOOS, runtime.GOARCH)
}

func versions() string {
	text := runtime.Version() + ", etcd " + version.Version
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, module := range info.Deps {
			if module.Path == "k8s.io/apiserver" {
				text += ", " + module.Path + " " + module.Version
			}
		}
	}
	return text
}

// sourceRevision is empty outside a git checkout.
func sourceRevision() string {
	out, _ := exec.Command("git", "describe", "--always", "--dirty").Output()
	return strings.TrimSpace(string(out))
}
