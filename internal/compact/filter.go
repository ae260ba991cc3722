package compact

import "hash/maphash"

const (
	minFilterBuckets = 16
	maxFilterBuckets = 2048 // 64 KiB

	// A mark is a string's hash with its low bits replaced by its owner's.
	ownerBits = 16
	ownerMask = 1<<ownerBits - 1
)

var seed = maphash.MakeSeed()

func hashOwner(owner string) uint64 {
	return maphash.String(seed, owner)
}

// filter remembers recent strings and who showed them. It forgets freely: a
// mistake either way costs a few bytes and never changes an object.
type filter struct {
	buckets [][4]uint64 // marks; zero is a free slot
	marks   int
}

// repeated reports whether an owner other than this one has shown s, and then
// forgets s. Otherwise it remembers s.
func (f *filter) repeated(s string, owner uint64) bool {
	if f.marks >= len(f.buckets) && len(f.buckets) < maxFilterBuckets {
		f.grow()
	}
	mark := maphash.String(seed, s)&^ownerMask | owner&ownerMask
	bucket := f.bucket(mark)
	for i, old := range bucket {
		if old == mark {
			return false
		}
		if old^mark <= ownerMask {
			bucket[i] = 0
			f.marks--
			return true
		}
	}
	f.remember(mark)
	return false
}

func (f *filter) bucket(mark uint64) *[4]uint64 {
	return &f.buckets[mark>>ownerBits&uint64(len(f.buckets)-1)]
}

func (f *filter) remember(mark uint64) {
	bucket := f.bucket(mark)
	for i, old := range bucket {
		if old == 0 {
			bucket[i] = mark
			f.marks++
			return
		}
	}
	// The victim depends on the owner, or two strings that every object holds
	// could evict each other for ever.
	bucket[(mark&ownerMask)*(mark>>48|1)>>14%4] = mark
}

func (f *filter) grow() {
	old := f.buckets
	*f = filter{buckets: make([][4]uint64, max(minFilterBuckets, 2*len(old)))}
	for _, bucket := range old {
		for _, mark := range bucket {
			if mark != 0 {
				f.remember(mark)
			}
		}
	}
}
