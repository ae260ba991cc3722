package watchcache

import "github.com/cespare/xxhash/v2"

// A revision does not say which history it belongs to, but the content at it does. The digest of a set
// of entries is the sum of theirs, so it follows each change at no cost, and every replica of one
// binary comes to the same. It is no defence against forgery.

// digest covers the key, the UID, the revision and the decoded object. A nil entry has none.
func (e *Entry) digest() uint64 {
	if e == nil {
		return 0
	}
	const odd = 0x9e3779b97f4a7c15
	sum := xxhash.Sum64String(e.identity())
	content := uint64(e.storedSize) << 32
	if e.unreadable == nil {
		content |= uint64(e.packed.Load().Checksum())
	}
	for _, word := range [...]uint64{uint64(e.revision), content} {
		sum = (sum ^ word) * odd
		sum ^= sum >> 32
	}
	return sum
}

// DigestAt returns the digest of the whole resource at a revision, unless that is before history or
// after the latest snapshot.
func (c *Cache) DigestAt(revision int64) (uint64, bool) {
	s, h := c.Snapshot(), c.history
	h.mu.RLock()
	defer h.mu.RUnlock()
	if revision < h.floor || revision > s.revision {
		return 0, false
	}
	if next := h.events.Search(func(ev *event) bool { return ev.revision > revision }); next < s.position {
		return h.events.At(next).digestBefore, true
	}
	return s.digest, true
}
