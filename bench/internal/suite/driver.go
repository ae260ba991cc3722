package suite

import (
	"context"
	"errors"
	"fmt"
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

// Run takes the selected figures, and saves the results after every contender process. A figure
// that misses its target is no error; one that is void is.
func Run(ctx context.Context, o Options) error {
	jobs := o.plan()
	if len(jobs) == 0 {
		return errors.New("no row matches the given rows, shapes and contenders")
	}
	if err := o.checkFeasible(jobs); err != nil {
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
	outside, err := newOutside(ctx, etcd.URL, o.Corpus)
	if err != nil {
		return err
	}
	defer func() { _ = outside.etcd.Close() }()

	type key struct {
		order     int
		contender report.Contender
	}
	taken := map[key]report.Series{}
	start, failures := time.Now(), 0
	stamp := start.UTC().Format(time.RFC3339) + " " + sourceRevision()
	for i, job := range jobs {
		log.Printf("[%d/%d %s] %s: %s, %s, repetition %d", i+1, len(jobs), time.Since(start).Round(time.Second),
			sections[job.Section].title, job.Dataset.Shape, job.Contender, job.Repetition+1)
		job.Etcd = etcd
		figures, err := outside.serve(job, logs)
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if err != nil {
			failures++
			log.Printf("    VOID: %v", err)
		}
		for _, row := range job.rows {
			series := taken[key{row.Order, job.Contender}]
			series.Taken = stamp
			if err != nil {
				series.Void = err.Error()
			} else {
				series.Values, series.Detail = append(series.Values, figures[row.ID].Value), figures[row.ID].Detail
			}
			taken[key{row.Order, job.Contender}] = series
			results.Set(row, job.Contender, series)
		}
		if err := results.Save(o.Out); err != nil {
			return err
		}
	}
	log.Printf("Finished in %s", time.Since(start).Round(time.Second))
	fmt.Print(results.Markdown())
	if o.Corpus.Source != "" {
		fmt.Print("\n", savings(results, o.Corpus))
	}
	if failures > 0 {
		return fmt.Errorf("%d of %d contender processes were invalid; see %s", failures, len(jobs), logs.Name())
	}
	return nil
}

// maxStoredBytes bounds the JSON made from a user's file. Stock needs many times as much memory to list it.
const maxStoredBytes = 250_000_000

// checkFeasible finds, before any work is done, what would make the run fail late.
func (o Options) checkFeasible(jobs []Job) error {
	if slices.ContainsFunc(jobs, func(j Job) bool { return j.scenario.whole }) {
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
