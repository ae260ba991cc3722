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
	// Repetitions, if zero, runs everything once and then as much again as a schedule has time for.
	Repetitions int
	// Extended adds the shapes that a plain run leaves out of some rows.
	Extended bool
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
	timeout  time.Duration
}

// A round is one repetition of a scenario on one shape, by each contender in turn. It is never empty.
type round []Job

// repeated returns the next repetition. Contenders swap places, so that drift in the machine's speed
// falls on both alike.
func (r round) repeated() round {
	next := slices.Clone(r)
	slices.Reverse(next)
	for i := range next {
		next[i].Repetition++
	}
	return next
}

// plan lists the rounds that must run, in order.
func (o Options) plan() (rounds []round) {
	for i, section := range sections {
		for j, scenario := range section.scenarios {
			for _, shape := range scenario.shapes {
				r := o.firstRound(i, j, shape)
				for n := 0; len(r) > 0 && n < max(o.Repetitions, 1); n++ {
					rounds, r = append(rounds, r), r.repeated()
				}
			}
		}
	}
	return rounds
}

// firstRound returns nil if the options select nothing of the scenario on that shape.
func (o Options) firstRound(section, index int, shape dataset.Shape) (r round) {
	scenario := sections[section].scenarios[index]
	d := o.Corpus.Dataset(shape, o.Objects)
	if scenario.resize != nil {
		d = scenario.resize(d)
	}
	if !slices.Contains(o.Shapes, shape) || scenario.whole && !d.SuitsKubeAPIServer() {
		return nil
	}
	for _, contender := range o.Contenders {
		job := Job{
			Contender: contender, Section: section, Scenario: index, Quick: o.Quick, Profiles: o.Profiles,
			Dataset: d, APIServer: o.APIServer, scenario: scenario, timeout: o.jobTimeout(),
		}
		if o.addSteps(&job); len(job.Steps) > 0 {
			r = append(r, job)
		}
	}
	return r
}

// jobTimeout is about twice what the longest job needs, so that one which hangs leaves time for the others.
func (o Options) jobTimeout() time.Duration {
	timeout := 6 * time.Minute * time.Duration(1+(o.Objects-1)/report.PublishedObjects)
	if o.Profiles != "" || o.Corpus.Source != "" {
		return 5 * timeout
	}
	return timeout
}

func (o Options) addSteps(job *Job) {
	shape := job.Dataset.Shape
	var due []int
	for i, step := range job.scenario.steps {
		if step.oursOnly && job.Contender == report.Stock || step.shapes != nil && !slices.Contains(step.shapes, shape) ||
			!o.Extended && slices.Contains(step.extended, shape) || step.needsPods && o.Corpus.Kind != dataset.Pod {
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
