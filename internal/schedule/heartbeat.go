package schedule

import (
	"cmp"
	"context"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/internal/pause"
)

const (
	// A quiet cache has to follow the store's revision, or its stream could not resume after a
	// compaction. Each gets a turn at least once in beatsPerRound heartbeats, and a server with
	// few resources can afford minTurns at each.
	beatsPerRound = 12
	minTurns      = 8

	// minBeatTimeout keeps a short heartbeat from taking a busy store for a lost one.
	minBeatTimeout = 5 * time.Second
	// beatReaders is how many members may fail to read the revision before the fault is the
	// cluster's. One alone may just have lost its rights.
	beatReaders = 3
)

// Beat is what a heartbeat tells one member.
type Beat struct {
	// Revision is the store's, unless Err says why it could not be read.
	Revision int64
	Err      error
	// CatchUp says that it is the member's turn to ask for progress.
	CatchUp bool
}

func (s *Scheduler) beat(ctx context.Context) {
	logger, failing := klog.FromContext(ctx), false
	for number := int64(1); pause.For(ctx, s.heartbeat); number++ {
		members := s.all()
		if len(members) == 0 {
			continue
		}
		revision, err := s.current(ctx, members, number)
		switch {
		case ctx.Err() != nil:
			return
		case err != nil && !failing:
			logger.Error(err, "Cannot read "+s.store+"'s revision, so no cache can tell whether it is current")
		case err == nil && failing:
			logger.Info("The revision of " + s.store + " can be read again")
		}
		failing = err != nil

		standings := make([]standing, len(members))
		for i, m := range members {
			standings[i] = standing{revision: m.Revision(), lastTurn: m.lastTurn}
		}
		for _, i := range turns(standings, revision, s.compacted()) {
			members[i].lastTurn = number
		}
		for _, m := range members {
			m.OnBeat(Beat{Revision: revision, Err: err, CatchUp: m.lastTurn == number})
		}
	}
}

func (s *Scheduler) current(ctx context.Context, members []*Member, number int64) (revision int64, err error) {
	ctx, cancel := context.WithTimeout(ctx, max(s.heartbeat, minBeatTimeout))
	defer cancel()
	for i := range min(beatReaders, len(members)) {
		if revision, err = members[(int(number)+i)%len(members)].Current(ctx); err == nil {
			return revision, nil
		}
	}
	return 0, err
}

// standing is what decides whether a member gets a turn.
type standing struct{ revision, lastTurn int64 }

// turns returns the indexes of the members that catch up at this beat: of those behind the store, the
// ones that have waited longest, and all that compaction has overtaken.
func turns(members []standing, current, compacted int64) []int {
	var behind []int
	for i, m := range members {
		if m.revision < current {
			behind = append(behind, i)
		}
	}
	slices.SortStableFunc(behind, func(a, b int) int { return cmp.Compare(members[a].lastTurn, members[b].lastTurn) })
	quota := max(minTurns, (len(members)+beatsPerRound-1)/beatsPerRound)
	var chosen []int
	for place, i := range behind {
		if place < quota || members[i].revision < compacted {
			chosen = append(chosen, i)
		}
	}
	return chosen
}
