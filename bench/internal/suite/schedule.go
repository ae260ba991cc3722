package suite

import (
	"cmp"
	"slices"
	"time"
)

// runTime is when a plain run stops spending time on figures that it can do without.
const runTime = 26 * time.Minute

// A schedule hands out the planned rounds. With the time that is then left of runTime, it gives each job that
// failed one more try, and then repeats the noisy rounds, the shortest first.
type schedule struct {
	planned []round
	// repeats is false if only the planned rounds are to run.
	repeats bool
	extras  []extraRound
}

type extraRound struct {
	round
	// estimate is how long the planned round took.
	estimate time.Duration
}

// next returns nil when the run is over.
func (s *schedule) next(elapsed time.Duration) (r round) {
	if len(s.planned) > 0 {
		r, s.planned = s.planned[0], s.planned[1:]
		return r
	}
	s.repeats = false
	for r == nil && len(s.extras) > 0 {
		if elapsed+s.extras[0].estimate <= runTime {
			r = s.extras[0].round
		}
		s.extras = s.extras[1:]
	}
	return r
}

// done takes the outcome of the round that next last returned. failed has those of its jobs that gave no figures.
func (s *schedule) done(r, failed round, took time.Duration) {
	switch {
	case !s.repeats:
		return
	case len(failed) > 0:
		s.extras = append(s.extras, extraRound{failed, took})
	case r[0].scenario.noisy:
		s.extras = append(s.extras, extraRound{r.repeated(), took})
	}
	slices.SortStableFunc(s.extras, func(a, b extraRound) int {
		return cmp.Or(cmp.Compare(a.round[0].Repetition, b.round[0].Repetition), cmp.Compare(a.estimate, b.estimate))
	})
}
