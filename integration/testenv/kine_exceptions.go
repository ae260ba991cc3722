package testenv

import (
	"regexp"
	"testing"
)

// notOnKine lists the tests that "make kine-test" selects and that need what kine does not have.
var notOnKine = []struct{ tests, reason string }{
	{`^TestUpstream/.*/RunTestWatchMultiKeyTransaction$`, "kine has no transaction of several keys"},
	{`^TestUpstream/.*/RunTestCorrectness$`, "its script expects to make revision 2, which kine uses for a key of its own"},
	{`^TestUpstream/cacher/RunTestOptimisticConcurrency$`, "it allows no read before a deletion, which kine needs; see TestWritesStartFromTheCachedObject"},
	{`^TestUpstream/backend/`, "the backend is the stock store: kine refuses some of its writes, and can leave its requests for progress unanswered"},
	{`^TestLeasesAreReused/|^TestLeaseExpiryIsOneStep$`, "a lease is just a time to live, and cannot be inspected or revoked"},
	{`^TestCompactionSurvivesLosingItsKey$`, "kine's stand-in for the compaction key cannot be deleted by that name"},
	{`^TestSameErrorsAsStock/.*/create_too_large$`, "kine accepts larger values than etcd does"},
	{`^TestRebuildingObjectsCallsNoTransformerOrCodec$`, "the stock store, which it compares with, fails a list with a limit of 10"},
	{`^TestSameBytesAsStock/cacher$`, "kine refuses the deletions of the stock cacher, which it compares with"},
	{`^TestListsInEveryFormatWhileMemoryIsReclaimed$`, "it deletes past the store, in a form that kine refuses"},
	{`^TestMutualTLS/|^TestMissingCertificateIsNamed$`, "the harness starts kine without TLS"},
}

// SkipIfNotOnKine skips a test that is listed here. StartEtcd calls it.
func SkipIfNotOnKine(t testing.TB) {
	t.Helper()
	for _, exception := range notOnKine {
		if OnKine() && regexp.MustCompile(exception.tests).MatchString(t.Name()) {
			t.Skip("not on kine: " + exception.reason)
		}
	}
}
