package session

import (
	"errors"
	"slices"
	"testing"

	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/feed"
	"github.com/crowsnest/crowsnest/watchcache"
)

func TestWhatAConfirmationMakesOfEtcdsAnswers(t *testing.T) {
	cached := things(3, 2)
	for name, c := range map[string]struct {
		stored   []feed.Record
		failure  error
		failures int
		outage   error
		want     error
		attempts int
	}{
		"equal":                      {stored: cached, attempts: 1},
		"a key more":                 {stored: things(4, 2), want: watchcache.ErrDiverged, attempts: 1},
		"the last key less":          {stored: cached[:2], want: watchcache.ErrDiverged, attempts: 1},
		"a middle key less":          {stored: slices.Delete(slices.Clone(cached), 1, 2), want: watchcache.ErrDiverged, attempts: 1},
		"other revisions":            {stored: things(3, 3), want: watchcache.ErrDiverged, attempts: 1},
		"compacted":                  {failure: feed.ErrCompacted, failures: 99, attempts: 1},
		"restored":                   {failure: feed.ErrRestored, failures: 99, want: feed.ErrRestored, attempts: 1},
		"a passing failure":          {stored: cached, failure: errFault, failures: confirmAttempts - 1, attempts: confirmAttempts},
		"a lasting failure":          {stored: cached, failure: errFault, failures: 99, want: errFault, attempts: confirmAttempts},
		"the store is away for long": {stored: cached, failure: errFault, failures: 99, outage: errFault, attempts: 100},
	} {
		withRig(t, name, 10, cached, func(t *testing.T, r rig) {
			attempts := 0
			a := auditor{cache: r.cache, limit: unlimited, metrics: r.metrics, outage: func() error { return c.outage },
				archive: archive{keys: func(visit func([]feed.Record) error) error {
					if attempts++; attempts <= c.failures {
						return c.failure
					}
					return visit(c.stored)
				}}}
			if err := a.confirm(r.ctx); !errors.Is(err, c.want) {
				t.Errorf("got %v, want %v", err, c.want)
			}
			expect.Equal(t, "attempts", attempts, c.attempts)
		})
	}
}
