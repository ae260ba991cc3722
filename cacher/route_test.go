package cacher

import "testing"

func TestWhereAReadGoesFirst(t *testing.T) {
	var (
		filling   = condition{}
		healthy   = condition{filled: true, progress: true, revision: 100, compacted: 50}
		encrypted = condition{filled: true, progress: true, revision: 100, transformed: true}
		oldEtcd   = condition{filled: true, revision: 100}
	)
	for name, c := range map[string]struct {
		read      read
		condition condition
		miss      miss
		want      destination
	}{
		"get while filling":           {read{verb: getVerb}, filling, missUnfilled, toEtcd},
		"small list while filling":    {read{shape: smallList}, filling, missUnfilled, toEtcd},
		"large list while filling":    {read{shape: largeList}, filling, missUnfilled, toWait},
		"any list while filling":      {read{consistency: notOlderThan, shape: largeList}, filling, missUnfilled, toWait},
		"exact list while filling":    {read{consistency: exact, revision: 5, shape: largeList}, filling, missUnfilled, toEtcd},
		"watch of one while filling":  {read{verb: watchVerb}, filling, missUnfilled, toWait},
		"consistent get":              {read{verb: getVerb}, healthy, noMiss, toCache},
		"consistent list":             {read{shape: largeList}, healthy, noMiss, toCache},
		"future revision":             {read{consistency: notOlderThan, revision: 200}, healthy, noMiss, toCache},
		"exact at the compaction":     {read{consistency: exact, revision: 50}, healthy, noMiss, toCache},
		"exact before the compaction": {read{consistency: exact, revision: 49}, healthy, missCompacted, toEtcd},
		"encrypted consistent get":    {read{verb: getVerb}, encrypted, missPlaintext, toEtcd},
		"encrypted stale get":         {read{consistency: notOlderThan, verb: getVerb}, encrypted, noMiss, toCache},
		"encrypted consistent list":   {read{shape: largeList}, encrypted, noMiss, toCache},
		"old etcd, consistent":        {read{shape: largeList}, oldEtcd, missNoProgress, toEtcd},
		"old etcd, initial events":    {read{verb: watchVerb, shape: largeList}, oldEtcd, missNoProgress, toEtcd},
		"old etcd, revision reached":  {read{consistency: notOlderThan, revision: 100}, oldEtcd, noMiss, toCache},
		"old etcd, revision ahead":    {read{consistency: notOlderThan, revision: 101}, oldEtcd, missNoProgress, toEtcd},
	} {
		m := foresee(c.read, c.condition)
		if got := route(c.read, m); m != c.miss || got != c.want {
			t.Errorf("%s: got %d because %v, want %d because %v", name, got, m, c.want, c.miss)
		}
	}
}

func TestWhereAReadGoesAfterAMiss(t *testing.T) {
	get, page, list := read{verb: getVerb}, read{shape: smallList}, read{shape: largeList}
	since := read{consistency: notOlderThan, revision: 5, shape: largeList}
	watchOne, watchAll := read{verb: watchVerb}, read{verb: watchVerb, shape: largeList}
	for name, c := range map[string]struct {
		read read
		miss miss
		want destination
	}{
		"lagging get":                   {get, missLagging, toEtcd},
		"lagging page":                  {page, missLagging, toEtcdInTurn},
		"lagging list":                  {list, missLagging, toEtcdInTurn},
		"lagging list at a revision":    {since, missLagging, toEtcdIfRoom},
		"get behind a webhook":          {get, missDecoding, toEtcd},
		"list behind a webhook":         {list, missDecoding, toEtcdIfRoomSoon},
		"the same at a revision":        {since, missDecoding, toRetry},
		"watch of one behind a webhook": {watchOne, missDecoding, toRetry},
		"lagging watch of one":          {watchOne, missLagging, toEtcd},
		"lagging watch-list":            {watchAll, missLagging, toEtcdIfRoom},
		"unconfirmed get":               {get, missUnconfirmed, toEtcd},
		"unconfirmed list":              {list, missUnconfirmed, toEtcdInTurn},
		"get in doubt":                  {get, missInDoubt, toEtcd},
		"list in doubt":                 {list, missInDoubt, toEtcdIfRoom},
		"watch in doubt":                {watchOne, missInDoubt, toRetry},
		"watch behind backfill":         {watchAll, missBackfilling, toRetry},
		"list beyond history":           {list, missBeyondHistory, toEtcd},
		"unreadable get":                {get, missUnreadable, toEtcd},
		"foreign key":                   {list, missOutside, toEtcd},
	} {
		if got := route(c.read, c.miss); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}
