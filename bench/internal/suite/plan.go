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
	Objects    int
	// Repetitions applies to the two caches on Pods. CostlyRepetitions replaces it for costly
	// steps, for the other shapes and for the other contenders.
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
	Contender         report.Contender
	Dataset           dataset.Dataset
	Section, Scenario int
	Steps             []int
	Repetition        int
	Quick             bool
	Etcd, Profiles    string

	// rows stays in the driver.
	rows []report.Row
}

// plan lists the jobs in running order. Contenders take turns, and swap places from one repetition
// to the next, so that drift in the machine's speed falls on all alike.
func (o Options) plan() (jobs []Job) {
	for i, section := range sections {
		for j, scenario := range section.scenarios {
			for _, shape := range scenario.shapes {
				if !slices.Contains(o.Shapes, shape) {
					continue
				}
				contenders := slices.Clone(o.Contenders)
				for repetition := range o.Repetitions {
					for _, contender := range contenders {
						job := Job{
							Contender: contender, Section: i, Scenario: j, Repetition: repetition, Quick: o.Quick, Profiles: o.Profiles,
							Dataset: dataset.Dataset{Shape: shape, Objects: o.Objects * max(scenario.multiple, 1)},
						}
						if o.addSteps(&job, scenario.steps); len(job.Steps) > 0 {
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

func (o Options) addSteps(job *Job, steps []step) {
	shape := job.Dataset.Shape
	for i, step := range steps {
		if job.Repetition >= o.repetitions(step, shape, job.Contender) {
			continue
		}
		before := len(job.rows)
		for k, r := range step.rows {
			if o.Rows.MatchString(r.id) {
				job.rows = append(job.rows, report.Row{
					ID: r.id, Title: r.title, Unit: r.unit, Target: r.targets[shape], Shape: string(shape), Section: sections[job.Section].title,
					Order: place(job.Section, job.Scenario, i, k, slices.Index(dataset.Shapes, shape)),
				})
			}
		}
		if len(job.rows) > before {
			job.Steps = append(job.Steps, i)
		}
	}
}

func (o Options) repetitions(s step, shape dataset.Shape, contender report.Contender) int {
	contenders := s.contenders
	if contenders == nil {
		contenders = caches
	}
	isPod, isCache := slices.Contains(pods, shape), slices.Contains(caches, contender)
	switch {
	case !slices.Contains(contenders, contender), s.shapes != nil && !slices.Contains(s.shapes, shape), !isPod && !isCache:
		return 0
	case !o.Extended && (slices.Contains(s.extended, contender) || shape == dataset.Unstructured && !isCache):
		return 0
	case slices.Contains(s.costly, contender), !isPod, !isCache:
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
