package suite

import (
	"regexp"
	"slices"
	"time"

	"github.com/crowsnest/crowsnest/bench/internal/dataset"
	"github.com/crowsnest/crowsnest/bench/internal/report"
)

// Options says what to run.
type Options struct {
	Rows       *regexp.Regexp
	Shapes     []dataset.Shape
	Contenders []report.Contender
	Corpus     *dataset.Corpus
	Objects    int
	// APIServer is the path of crowsnest-apiserver.
	APIServer string
	// Repetitions, unless zero, replaces each scenario's own number.
	Repetitions int
	// Quick shrinks the numbers of watchers and writes, and all durations.
	Quick bool
	// Out is the directory of the results; Profiles, unless empty, that of the profiles.
	Out, Profiles string
}

// A Job is the work of one contender process.
type Job struct {
	Contender         report.Contender
	Dataset           dataset.Dataset
	Section, Scenario int
	Steps             []int
	Repetition        int
	Quick             bool
	// Etcd is a URL.
	Etcd                string
	APIServer, Profiles string

	// These do not pass between processes.
	scenario scenario
	rows     []report.Row
}

// work names one scenario on one shape.
type work struct {
	section, scenario int
	shape             dataset.Shape
}

// A round is one repetition of some work, by each contender in turn.
type round struct {
	work work
	jobs []Job
	// optional rounds are left out if the run is short of time.
	optional bool
}

// runTime keeps make bench within half an hour.
const runTime = 29 * time.Minute

// fits says whether to run the round, given the time so far and the time that the same work took before.
func (r round) fits(elapsed, before time.Duration) bool {
	return !r.optional || elapsed+before <= runTime
}

// plan lists the rounds in running order, the optional ones last. Contenders swap places from one
// repetition to the next, so that drift in the machine's speed falls on both alike.
func (o Options) plan() []round {
	var required, optional []round
	for i, section := range sections {
		for j, scenario := range section.scenarios {
			for _, shape := range scenario.shapes {
				for repetition := range o.repetitions(scenario) {
					r := o.round(work{i, j, shape}, repetition)
					switch {
					case len(r.jobs) == 0:
					case r.optional:
						optional = append(optional, r)
					default:
						required = append(required, r)
					}
				}
			}
		}
	}
	return append(required, optional...)
}

func (o Options) repetitions(s scenario) int {
	switch {
	case o.Repetitions > 0:
		return o.Repetitions
	case s.repeat == once:
		return 1
	default:
		return 2
	}
}

// round has no jobs if the options select nothing of the work.
func (o Options) round(w work, repetition int) round {
	scenario := sections[w.section].scenarios[w.scenario]
	r := round{work: w, optional: repetition > 0 && o.Repetitions == 0 && scenario.repeat == twiceIfTimeAllows}
	d := o.Corpus.Dataset(w.shape, o.Objects)
	if scenario.resize != nil {
		d = scenario.resize(d)
	}
	if !slices.Contains(o.Shapes, w.shape) || scenario.whole && !d.SuitsKubeAPIServer() {
		return r
	}
	for _, contender := range o.Contenders {
		job := Job{
			Contender: contender, Section: w.section, Scenario: w.scenario, Repetition: repetition, Quick: o.Quick, Profiles: o.Profiles,
			Dataset: d, APIServer: o.APIServer, scenario: scenario,
		}
		if o.addSteps(&job); len(job.Steps) > 0 {
			r.jobs = append(r.jobs, job)
		}
	}
	if repetition%2 == 1 {
		slices.Reverse(r.jobs)
	}
	return r
}

func (o Options) addSteps(job *Job) {
	shape := job.Dataset.Shape
	var due []int
	for i, step := range job.scenario.steps {
		if step.oursOnly && job.Contender == report.Stock || step.shapes != nil && !slices.Contains(step.shapes, shape) ||
			step.needsPods && o.Corpus.Kind != dataset.Pod {
			continue
		}
		due = append(due, i)
		before := len(job.rows)
		for k, r := range step.rows {
			if o.Rows.MatchString(r.id) {
				job.rows = append(job.rows, report.Row{
					ID: r.id, Title: r.title, Unit: r.unit, Shape: string(shape), Section: sections[job.Section].title,
					Order: place(job.Section, job.Scenario, i, k, slices.Index(dataset.Shapes, shape)),
				})
			}
		}
		switch {
		case len(job.rows) == before:
		case step.cumulative:
			job.Steps = slices.Clone(due)
		default:
			job.Steps = append(job.Steps, i)
		}
	}
}

func place(digits ...int) (n int) {
	for _, digit := range digits {
		n = n*100 + digit
	}
	return n
}
