package watchcache

import (
	"testing"
	"testing/synctest"

	"github.com/crowsnest/crowsnest/watchcache/internal/things"
)

func TestADigestNamesTheContentAtARevision(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		write := func(labelSets ...string) *fixture {
			f := start(t, testConfig(), 3)
			for _, set := range labelSets {
				f.put(things.New("ns/a", set))
			}
			return f
		}
		first, behind, forked := write("a=1", "a=2", "a=3"), write("a=1", "a=2"), write("a=1", "a=9")
		for revision, same := range map[int64]bool{1: true, 2: true, 3: false} {
			want, _ := first.DigestAt(revision)
			if got, ok := behind.DigestAt(revision); !ok || got != want {
				t.Errorf("at %d, a replica has %x, want %x", revision, got, want)
			}
			if got, _ := forked.DigestAt(revision); got == want != same {
				t.Errorf("at %d, another history has %x beside %x", revision, got, want)
			}
		}
		for _, revision := range []int64{0, 4} {
			if _, ok := behind.DigestAt(revision); ok {
				t.Errorf("revision %d has a digest", revision)
			}
		}
	})
}
