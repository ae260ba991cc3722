package watchcache

import stock "k8s.io/apiserver/pkg/storage/cacher/metrics"

// Stats describes a cache at one moment.
type Stats struct {
	Revision, HistoryFloor                                int64
	Entries, Unreadable, Indexes, HistoryEvents           int
	Starting, Live, Lagging                               int // watchers
	EntryBytes, HistoryBytes, DecodedBytes, FrameBytes    int64
	SharedBytes, IndexBytes, SnapshotBytes, IncomingBytes int64
}

// Stats returns the cache's present figures.
func (c *Cache) Stats() Stats {
	s, history, watchers := c.Snapshot(), c.history.extent(), c.dispatcher.census()
	return Stats{
		Revision:      s.revision,
		HistoryFloor:  history.floor,
		Entries:       s.entries.Len(),
		Unreadable:    s.unreadable.Len(),
		Indexes:       len(s.indexes),
		HistoryEvents: history.events,
		Starting:      watchers[starting],
		Live:          watchers[live] + watchers[selfServed],
		Lagging:       watchers[lagging],
		EntryBytes:    c.liveBytes(),
		HistoryBytes:  c.history.account.Bytes(),
		DecodedBytes:  c.origin.decodedBytes.Load(),
		FrameBytes:    c.origin.frameBytes.Load(),
		SharedBytes:   c.origin.sharedBytes.Load(),
		IndexBytes:    c.accounts.indexes.Bytes(),
		SnapshotBytes: c.accounts.snapshots.Bytes() + c.dispatcher.retention.account.Bytes() + c.dispatcher.backlogs.account.Bytes(),
		IncomingBytes: c.accounts.incoming.Bytes(),
	}
}

// report moves the resource's gauges by the difference, since other caches may add to them too.
func (c *Cache) report(was, is Stats) {
	if was == is {
		return
	}
	m := c.origin.metrics
	m.EntryBytes.Add(float64(is.EntryBytes - was.EntryBytes))
	m.HistoryBytes.Add(float64(is.HistoryBytes - was.HistoryBytes))
	m.DecodedBytes.Add(float64(is.DecodedBytes - was.DecodedBytes))
	m.FrameBytes.Add(float64(is.FrameBytes - was.FrameBytes))
	m.SharedBytes.Add(float64(is.SharedBytes - was.SharedBytes))
	m.IndexBytes.Add(float64(is.IndexBytes - was.IndexBytes))
	m.SnapshotBytes.Add(float64(is.SnapshotBytes - was.SnapshotBytes))
	m.IncomingBytes.Add(float64(is.IncomingBytes - was.IncomingBytes))
	m.Unreadable.Add(float64(is.Unreadable - was.Unreadable))
	m.Starting.Add(float64(is.Starting - was.Starting))
	m.Live.Add(float64(is.Live - was.Live))
	m.Lagging.Add(float64(is.Lagging - was.Lagging))
	m.Resync.StalledWatchers.Add(float64(is.Lagging - was.Lagging))
	if is.Revision != 0 {
		stock.RecordResourceVersion(m.GroupResource, uint64(is.Revision))
		stock.WatchCacheCapacity.WithLabelValues(m.Group, m.Resource).Set(float64(c.config.HistoryMaxEvents))
	}
}
