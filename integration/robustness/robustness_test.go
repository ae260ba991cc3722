package robustness

import (
	"flag"
	"testing"

	"github.com/crowsnest/crowsnest/integration/testenv"
)

var seedFlag = flag.Uint64("seed", 0, "the seed of the first round; 0 is a fixed one in TestRobustness and a fresh one in TestSoak")

func TestMain(m *testing.M) { testenv.Main(m) }

func TestRobustness(t *testing.T) {
	for i, c := range []struct {
		name          string
		first, second profile
	}{
		{"long history", roomy, roomy},
		{"short history", shortHistory, modest},
		{"tight budget", tightBudget, modest},
		{"beside stock", roomy, stockCacher},
		{"over a backend", overStock, overStock},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			seed := *seedFlag
			if seed == 0 {
				seed = uint64(i + 1)
			}
			s, exercised := startSystem(t, c.first, c.second), tally{}
			s.runRound(seed, exercised)
			exercised.expectEnough(t, s)
		})
	}
}
