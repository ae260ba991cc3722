package route

import "testing"

func TestWhereAReadGoesFirst(t *testing.T) {
	var (
		filling   = Condition{}
		healthy   = Condition{Filled: true, Progress: true, Revision: 100, Compacted: 50}
		encrypted = Condition{Filled: true, Progress: true, Revision: 100, Transformed: true}
		oldEtcd   = Condition{Filled: true, Revision: 100}
	)
	for name, c := range map[string]struct {
		read      Read
		condition Condition
		miss      Miss
		want      Destination
	}{
		"get while filling":           {Read{Verb: Get}, filling, MissUnfilled, ToStore},
		"small list while filling":    {Read{Shape: SmallList}, filling, MissUnfilled, ToStore},
		"large list while filling":    {Read{Shape: LargeList}, filling, MissUnfilled, ToWait},
		"any list while filling":      {Read{Consistency: NotOlderThan, Shape: LargeList}, filling, MissUnfilled, ToWait},
		"exact list while filling":    {Read{Consistency: Exact, Revision: 5, Shape: LargeList}, filling, MissUnfilled, ToStore},
		"watch of one while filling":  {Read{Verb: Watch}, filling, MissUnfilled, ToWait},
		"consistent get":              {Read{Verb: Get}, healthy, NoMiss, ToCache},
		"consistent list":             {Read{Shape: LargeList}, healthy, NoMiss, ToCache},
		"future revision":             {Read{Consistency: NotOlderThan, Revision: 200}, healthy, NoMiss, ToCache},
		"exact at the compaction":     {Read{Consistency: Exact, Revision: 50}, healthy, NoMiss, ToCache},
		"exact before the compaction": {Read{Consistency: Exact, Revision: 49}, healthy, MissCompacted, ToStore},
		"encrypted consistent get":    {Read{Verb: Get}, encrypted, MissPlaintext, ToStore},
		"encrypted stale get":         {Read{Consistency: NotOlderThan, Verb: Get}, encrypted, NoMiss, ToCache},
		"encrypted consistent list":   {Read{Shape: LargeList}, encrypted, NoMiss, ToCache},
		"old etcd, consistent":        {Read{Shape: LargeList}, oldEtcd, MissNoProgress, ToStore},
		"old etcd, initial events":    {Read{Verb: Watch, Shape: LargeList}, oldEtcd, MissNoProgress, ToStore},
		"old etcd, revision reached":  {Read{Consistency: NotOlderThan, Revision: 100}, oldEtcd, NoMiss, ToCache},
		"old etcd, revision ahead":    {Read{Consistency: NotOlderThan, Revision: 101}, oldEtcd, MissNoProgress, ToStore},
	} {
		m := Foresee(c.read, c.condition)
		if got := Decide(c.read, m); m != c.miss || got != c.want {
			t.Errorf("%s: got %d because %v, want %d because %v", name, got, m, c.want, c.miss)
		}
	}
}

func TestWhereAReadGoesAfterAMiss(t *testing.T) {
	get, page, list := Read{Verb: Get}, Read{Shape: SmallList}, Read{Shape: LargeList}
	since := Read{Consistency: NotOlderThan, Revision: 5, Shape: LargeList}
	watchOne, watchAll := Read{Verb: Watch}, Read{Verb: Watch, Shape: LargeList}
	for name, c := range map[string]struct {
		read Read
		miss Miss
		want Destination
	}{
		"lagging get":                   {get, MissLagging, ToStore},
		"lagging page":                  {page, MissLagging, ToStoreQueued},
		"lagging list":                  {list, MissLagging, ToStoreQueued},
		"lagging list at a revision":    {since, MissLagging, ToStoreIfRoom},
		"lagging next page":             {Read{Consistency: Exact, Revision: 5, Shape: SmallList}, MissLagging, ToStoreQueued},
		"get behind a webhook":          {get, MissDecoding, ToStore},
		"list behind a webhook":         {list, MissDecoding, ToStoreIfRoomSoon},
		"the same at a revision":        {since, MissDecoding, ToRetry},
		"watch of one behind a webhook": {watchOne, MissDecoding, ToRetry},
		"lagging watch of one":          {watchOne, MissLagging, ToStore},
		"lagging watch-list":            {watchAll, MissLagging, ToStoreIfRoom},
		"unconfirmed get":               {get, MissUnconfirmed, ToStore},
		"unconfirmed list":              {list, MissUnconfirmed, ToStoreQueued},
		"get in doubt":                  {get, MissInDoubt, ToStore},
		"list in doubt":                 {list, MissInDoubt, ToStoreIfRoom},
		"watch in doubt":                {watchOne, MissInDoubt, ToRetry},
		"watch behind backfill":         {watchAll, MissBackfilling, ToRetry},
		"list beyond history":           {list, MissBeyondHistory, ToStore},
		"unreadable get":                {get, MissUnreadable, ToStore},
		"foreign key":                   {list, MissOutside, ToStore},
	} {
		if got := Decide(c.read, c.miss); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}
