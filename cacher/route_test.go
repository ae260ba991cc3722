package cacher

import "testing"

func TestRoute(t *testing.T) {
	var (
		filling   = condition{}
		healthy   = condition{ready: true, progress: true, revision: 100, compacted: 50}
		encrypted = condition{ready: true, progress: true, revision: 100, transformed: true}
		oldEtcd   = condition{ready: true, revision: 100}
	)
	for name, c := range map[string]struct {
		read      read
		condition condition
		want      destination
	}{
		"get while filling":           {read{get: true}, filling, toEtcd},
		"small list while filling":    {read{shape: smallList}, filling, toEtcd},
		"large list while filling":    {read{shape: largeList}, filling, toWait},
		"any list while filling":      {read{consistency: notOlderThan, shape: largeList}, filling, toWait},
		"exact list while filling":    {read{consistency: exact, revision: 5, shape: largeList}, filling, toEtcd},
		"consistent get":              {read{get: true}, healthy, toCache},
		"consistent list":             {read{shape: largeList}, healthy, toCache},
		"future revision":             {read{consistency: notOlderThan, revision: 200}, healthy, toCache},
		"exact at the compaction":     {read{consistency: exact, revision: 50}, healthy, toCache},
		"exact before the compaction": {read{consistency: exact, revision: 49}, healthy, toEtcd},
		"encrypted consistent get":    {read{get: true}, encrypted, toEtcd},
		"encrypted stale get":         {read{consistency: notOlderThan, get: true}, encrypted, toCache},
		"encrypted consistent list":   {read{shape: largeList}, encrypted, toCache},
		"old etcd, consistent":        {read{shape: largeList}, oldEtcd, toEtcd},
		"old etcd, revision reached":  {read{consistency: notOlderThan, revision: 100}, oldEtcd, toCache},
		"old etcd, revision ahead":    {read{consistency: notOlderThan, revision: 101}, oldEtcd, toEtcd},
	} {
		if got := route(c.read, c.condition); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}
