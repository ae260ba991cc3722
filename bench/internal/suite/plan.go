package suite

import (
	"regexp"
	"slices"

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
	// Repetitions applies to the two caches. CostlyRepetitions replaces it for costly steps and
	// shapes, and for the other contenders.
	Repetitions, CostlyRepetitions int
	// Extended adds figures that no target needs: uncached etcd and the limit on unstructured
	// objects, and stock where Crowsnest is compared with itself.
	Extended bool
	// Quick shrinks the numbers of watchers and writes, and all durations.
	Quick bool
	// Out is the directory of the results; Profiles, unless empty, that of the profiles.
	Out, Profiles string
}

// A Job is the work of one contender process.
type Job struct {
	Contender           report.Contender
	Dataset             dataset.Dataset
	Section, Scenario   int
	Steps               []int
	Repetition          int
	Quick               bool
	Etcd                Etcd
	APIServer, Profiles string

	// These do not pass between processes.
	scenario scenario
	rows     []report.Row
}

// plan lists the jobs in running order. Contenders take turns, and swap places from one repetition
// to the next, so that drift in the machine's speed falls on all alike.
func (o Options) plan() (jobs []Job) {
	for i, section := range sections {
		for j, scenario := range section.scenarios {
			for _, shape := range scenario.shapes {
				d := o.Corpus.Dataset(shape, o.Objects)
				if scenario.resize != nil {
					d = scenario.resize(d)
				}
				if !slices.Contains(o.Shapes, shape) || scenario.whole && !d.SuitsKubeAPIServer() {
					continue
				}
				contenders := slices.Clone(o.Contenders)
				for repetition := range o.Repetitions {
					for _, contender := range contenders {
						job := Job{
							Contender: contender, Section: i, Scenario: j, Repetition: repetition, Quick: o.Quick, Profiles: o.Profiles,
							Dataset: d, APIServer: o.APIServer, scenario: scenario,
						}
						if o.addSteps(&job); len(job.Steps) > 0 {
							jobs = append(jobs, job)
						}
					}
					slices.Reverse(contenders)
				}
			}
		}
	}
	return jobs
}

func (o Options) addSteps(job *Job) {
	shape := job.Dataset.Shape
	var due []int
	for i, step := range job.scenario.steps {
		if job.Repetition >= o.repetitions(*job, step) {
			continue
		}
		due = append(due, i)
		before := len(job.rows)
		for k, r := range step.rows {
			if !o.Rows.MatchString(r.id) {
				continue
			}
			row := report.Row{
				ID: r.id, Title: r.title, Unit: r.unit, Shape: string(shape), Section: sections[job.Section].title,
				Order: place(job.Section, job.Scenario, i, k, slices.Index(dataset.Shapes, shape)),
			}
			if o.Corpus.Source == "" {
				row.Target, row.Absolute = r.targets[shape], slices.Equal(step.contenders, oursOnly)
			}
			job.rows = append(job.rows, row)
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

// repetitions says how often the job's contender takes a step on the job's dataset.
func (o Options) repetitions(job Job, s step) int {
	shape, contender, contenders := job.Dataset.Shape, job.Contender, s.contenders
	if contenders == nil {
		contenders = caches
	}
	// A shape is secondary in a scenario that is mainly about Pods. Outside the whole-server rows,
	// custom resources take too long to repeat as often as those.
	secondary := !slices.Contains(pods, shape) && len(job.scenario.shapes) > 1
	slow := shape == dataset.Unstructured && !job.scenario.whole
	isCache := slices.Contains(caches, contender)
	switch {
	case !slices.Contains(contenders, contender), s.shapes != nil && !slices.Contains(s.shapes, shape), secondary && !isCache:
		return 0
	case s.needsPods && o.Corpus.Kind != dataset.Pod:
		return 0
	case !o.Extended && (slices.Contains(s.extended, contender) || slow && !isCache):
		return 0
	case slices.Contains(s.costly, contender), slices.Contains(job.scenario.costly, contender), secondary, slow, !isCache:
		return o.CostlyRepetitions
	default:
		return o.Repetitions
	}
}

func place(digits ...int) (n int) {
	for _, digit := range digits {
		n = n*100 + digit
	}
	return n
}
