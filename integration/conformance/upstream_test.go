package conformance

import (
	"context"
	"errors"
	"path"
	"reflect"
	goruntime "runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"k8s.io/apiserver/pkg/features"
	"k8s.io/apiserver/pkg/storage"
	st "k8s.io/apiserver/pkg/storage/testing"
	"k8s.io/apiserver/pkg/storage/testing/correctness"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	featuregatetesting "k8s.io/component-base/featuregate/testing"

	"github.com/crowsnest/crowsnest/etcd3"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/settings"
)

// leftOut lists, for each layer, the tests that stock's counterpart runs and ours does not.
var leftOut = map[string]map[string]string{
	"cacher": {
		"RunTestWatchResync": "steps the stock cacher's fake clock through its resync passes and expects stalled " +
			"watchers to be cut at that cacher's buffer sizes; see TestStalledWatchers for its behaviour",
	},
}

// upstreamTest is one way to run one of upstream's functions.
type upstreamTest struct {
	name, variant string
	only          string // a layer's name, if the test is not for both
	setsGate      bool   // feature gates are global, so nothing else may run meanwhile
	delegated     bool   // it needs a process of its own
	run           func(*fixture)
}

func test(name string, run func(*fixture)) upstreamTest { return upstreamTest{name: name, run: run} }

// plain is test for a function that needs nothing but a store.
func plain(run func(context.Context, *testing.T, storage.Interface)) upstreamTest {
	name := strings.TrimPrefix(path.Ext(goruntime.FuncForPC(reflect.ValueOf(run).Pointer()).Name()), ".")
	return test(name, func(f *fixture) { run(f.ctx, f.t, f.open()) })
}

// watchSemantics is test for the functions that expect a watch from "0" to see the last Create.
func watchSemantics(run func(context.Context, *testing.T, storage.Interface)) upstreamTest {
	u := plain(run)
	u.setsGate, u.run = true, func(f *fixture) {
		if testenv.OnKine() {
			// They also watch from revision 1, which is before the fill, as a new kine is at 2.
			f.tuned(crowsnest.Backfill)
		}
		run(f.ctx, f.t, f.unprompted().open().delivering())
	}
	return u
}

// notified is test with an etcd that sends progress notifications of its own accord, within the function's patience.
func notified(name string, run func(*fixture)) upstreamTest {
	return upstreamTest{name: name, delegated: true, run: func(f *fixture) {
		f.etcdOptions = append(f.etcdOptions, testenv.WithProgressInterval(time.Second))
		run(f)
	}}
}

func (u upstreamTest) on(l layer) upstreamTest        { u.only = l.name; return u }
func (u upstreamTest) as(variant string) upstreamTest { u.variant = variant; return u }
func (u upstreamTest) alone() upstreamTest            { u.setsGate = true; return u }
func (u upstreamTest) runsOn(l layer) bool {
	return u.only == "" || u.only == l.name || l.cached && u.only == cacherLayer.name
}

var writeTests = []upstreamTest{
	test("RunTestCreate", func(f *fixture) { st.RunTestCreate(f.ctx, f.t, f.open(), f.checkStored) }),
	plain(st.RunTestCreateWithTTL),
	plain(st.RunTestCreateWithKeyExist),
	plain(st.RunTestKeySchema),

	plain(st.RunTestUnconditionalDelete),
	plain(st.RunTestConditionalDelete),
	plain(st.RunTestDeleteWithConflict),
	plain(st.RunTestDeleteWithSuggestion),
	plain(st.RunTestDeleteWithSuggestionAndConflict),
	plain(st.RunTestDeleteWithSuggestionOfDeletedObject),
	plain(st.RunTestValidateDeletionWithSuggestion),
	plain(st.RunTestValidateDeletionWithOnlySuggestionValid),
	plain(st.RunTestPreconditionalDeleteWithSuggestion),
	plain(st.RunTestPreconditionalDeleteWithOnlySuggestionPass),
	test("RunTestDeleteOnce", func(f *fixture) {
		st.RunTestDeleteOnce(f.ctx, f.t, f.open(), f.resource.Config.Prefix, f.codec)
	}),
	test("RunTestDeleteExpectedTransformOrDecodeError", func(f *fixture) {
		st.RunTestDeleteExpectedTransformOrDecodeError(f.ctx, f.t, f.open(), f.codec.Failing.Store)
	}).as("codec"),
	test("RunTestDeleteExpectedTransformOrDecodeError", func(f *fixture) {
		st.RunTestDeleteExpectedTransformOrDecodeError(f.ctx, f.t, f.transformed().open(), f.setTransformerFailing)
	}).as("transformer"),
	test("RunTestDeleteWithConflictAndMissingExpectedTransformOrDecodeError", func(f *fixture) {
		st.RunTestDeleteWithConflictAndMissingExpectedTransformOrDecodeError(f.ctx, f.t, f.open(), f.codec.Failing.Store)
	}),
	test("RunTestDeleteWithSuggestionAndMissingExpectedTransformOrDecodeError", func(f *fixture) {
		st.RunTestDeleteWithSuggestionAndMissingExpectedTransformOrDecodeError(f.ctx, f.t, f.open())
	}),

	test("RunTestGuaranteedUpdate", func(f *fixture) {
		st.RunTestGuaranteedUpdate(f.ctx, f.t, f.transformed().open(), f.checkStored)
	}),
	test("RunTestGuaranteedUpdateChecksStoredData", func(f *fixture) {
		f.codec.Codec = testenv.JSONCodec
		st.RunTestGuaranteedUpdateChecksStoredData(f.ctx, f.t, f.transformed().open())
	}),
	plain(st.RunTestGuaranteedUpdateWithTTL),
	plain(st.RunTestGuaranteedUpdateWithConflict),
	plain(st.RunTestGuaranteedUpdateWithSuggestionAndConflict),
	test("RunTestUpdateOnce", func(f *fixture) {
		st.RunTestUpdateOnce(f.ctx, f.t, f.open(), f.resource.Config.Prefix, f.codec)
	}),
	test("RunTestOptimisticConcurrency", func(f *fixture) {
		f.transformed().open()
		st.RunTestOptimisticConcurrency(f.ctx, f.t, f, f.layer.cached, f.recorder)
	}),
}

var readTests = []upstreamTest{
	test("RunTestGet", func(f *fixture) { st.RunTestGet(f.ctx, f.t, f.open(), f.increaseRV()) }),
	test("RunTestList", func(f *fixture) {
		f.indexed().open()
		st.RunTestList(f.ctx, f.t, f, f.compaction(), f.layer.cached, f.recorder)
	}),
	test("RunTestConsistentList", func(f *fixture) {
		store := f.unprompted().openHoldingProgress()
		st.RunTestConsistentList(f.ctx, f.t, store, store.writeElsewhere, f.layer.cached, true, f.layer.cached)
	}),
	test("RunTestGetListNonRecursive", func(f *fixture) { st.RunTestGetListNonRecursive(f.ctx, f.t, f.open().increaseRV(), f) }),
	plain(st.RunTestGetListRecursivePrefix),
	plain(st.RunTestNamespaceScopedList),
	test("RunTestNamespaceScopedList", func(f *fixture) {
		st.RunTestNamespaceScopedList(f.ctx, f.t, f.indexed().open())
	}).as("declared indexes").on(cacherLayer),
	plain(st.RunTestListPaging),
	test("RunTestListContinuation", func(f *fixture) {
		st.RunTestListContinuation(f.ctx, f.t, f.open(), f.checkCalls())
	}),
	test("RunTestListContinuationWithFilter", func(f *fixture) {
		st.RunTestListContinuationWithFilter(f.ctx, f.t, f.open(), f.checkCalls())
	}),
	test("RunTestListPaginationRareObject", func(f *fixture) {
		st.RunTestListPaginationRareObject(f.ctx, f.t, f.open(), f.checkCalls())
	}),
	test("RunTestListInconsistentContinuation", func(f *fixture) {
		st.RunTestListInconsistentContinuation(f.ctx, f.t, f.open(), f.compaction())
	}).on(etcd3Layer), // it pages at resource version "0", where a cache ignores the limit
	test("RunTestCompactRevision", func(f *fixture) {
		st.RunTestCompactRevision(f.ctx, f.t, f.open(), f.increaseRV(), f.compaction())
	}),
	test("RunTestStats", func(f *fixture) {
		f.resource.EmptyNamespaces = true
		f.transformed().open()
		if !f.layer.cached {
			expect.NoError(f.t, f.EnableResourceSizeEstimation(f.keys))
		}
		st.RunTestStats(f.ctx, f.t, f, f.codec, f.transformer, true)
	}),
	test("RunTestStats", func(f *fixture) {
		st.RunTestStats(f.ctx, f.t, f.open(), f.codec, f.transformer, false)
	}).as("without sizes").on(etcd3Layer),

	// These swap the transformer and expect to meet it on the next read, which no cache does.
	test("RunTestListResourceVersionMatch", func(f *fixture) { st.RunTestListResourceVersionMatch(f.ctx, f.t, f.open()) }).on(etcd3Layer),
	test("RunTestTransformationFailure", func(f *fixture) { st.RunTestTransformationFailure(f.ctx, f.t, f.open()) }).on(etcd3Layer),
	test("RunTestGetListWithErrorAggregation", func(f *fixture) {
		st.RunTestGetListWithErrorAggregation(f.ctx, f.t, f.open(), errCorrupt)
	}).on(etcd3Layer),
	test("RunTestGetListWithoutErrorAggregation", func(f *fixture) {
		featuregatetesting.SetFeatureGateDuringTest(f.t, utilfeature.DefaultFeatureGate, features.AllowUnsafeMalformedObjectDeletion, false)
		st.RunTestGetListWithoutErrorAggregation(f.ctx, f.t, f.open(), errCorrupt)
	}).on(etcd3Layer).alone(),
}

var watchTests = []upstreamTest{
	plain(st.RunTestWatch),
	plain(st.RunTestNamespaceScopedWatch),
	test("RunTestClusterScopedWatch", func(f *fixture) {
		f.resource.ClusterScoped = true
		st.RunTestClusterScopedWatch(f.ctx, f.t, f.open())
	}),
	test("RunTestWatchFromZero", func(f *fixture) {
		f.tuned(func(s *settings.Settings) { s.HistoryWindow, s.HistoryMinEvents = 50*time.Millisecond, 0 })
		st.RunTestWatchFromZero(f.ctx, f.t, f.open(), f.historyCompaction())
	}),
	plain(st.RunTestWatchFromNonZero),
	plain(st.RunTestDeleteTriggerWatch),
	plain(st.RunTestDelayedWatchDelivery),
	plain(st.RunTestWatchContextCancel),
	plain(st.RunTestWatcherTimeout),
	plain(st.RunTestWatchInitializationSignal),
	test("RunTestWatchMultiKeyTransaction", func(f *fixture) {
		f.open()
		st.RunTestWatchMultiKeyTransaction(f.ctx, f.t, f, f.etcd.Client)
	}),
	test("RunTestWatchDeleteEventObjectHaveLatestRV", func(f *fixture) {
		st.RunTestWatchDeleteEventObjectHaveLatestRV(f.ctx, f.t, f.open(), true, false, nil)
	}),
	test("RunTestWatchDeleteEventObjectHaveLatestRV", func(f *fixture) {
		f.resource.Prefix, f.resource.Config.Prefix = "/pods", "/"
		st.RunTestWatchDeleteEventObjectHaveLatestRV(f.ctx, f.t, f.open(), true, true, nil)
	}).as("without previous values"),
	test("RunTestWatchDeleteEventObjectHaveLatestRV", func(f *fixture) {
		f.resource.Prefix, f.resource.Config.Prefix, f.resource.ClusterScoped = "/pods", "/custom/prefix", true
		st.RunTestWatchDeleteEventObjectHaveLatestRV(f.ctx, f.t, f.open(), false, true, nil)
	}).as("without previous values, cluster-scoped"),
	notified("RunTestWatchDispatchBookmarkEvents", func(f *fixture) {
		st.RunTestWatchDispatchBookmarkEvents(f.ctx, f.t, f.open(), f.layer.cached)
	}),
	test("RunTestOptionalWatchBookmarksWithCorrectResourceVersion", func(f *fixture) {
		st.RunTestOptionalWatchBookmarksWithCorrectResourceVersion(f.ctx, f.t, unhurriedCreates{f.tuned(frequentBookmarks).open()})
	}).on(cacherLayer),
	plain(st.RunSendInitialEventsBackwardCompatibility),
	watchSemantics(st.RunWatchSemantics),
	watchSemantics(st.RunWatchSemanticInitialEventsExtended),
	watchSemantics(st.RunWatchListMatchSingle),
	test("RunTestWatchResync", func(f *fixture) {
		if testenv.OnKine() {
			// The test expects no bookmarks, and kine sends progress every few seconds by default.
			f.etcdOptions = append(f.etcdOptions, testenv.WithProgressInterval(time.Hour))
		}
		st.RunTestWatchResync(f.ctx, f.t, &lateCreates{fixture: f.open()}, false, false, f.compaction(), nil, nil)
	}).on(etcd3Layer),

	// These swap the transformer under a watch, or test options that only a cache sends to its store.
	test("RunTestWatchError", func(f *fixture) { st.RunTestWatchError(f.ctx, f.t, f.open()) }).on(etcd3Layer),
	test("RunWatchErrorIsBlockingFurtherEvents", func(f *fixture) {
		st.RunWatchErrorIsBlockingFurtherEvents(f.ctx, f.t, f.open())
	}).on(etcd3Layer),
	test("RunTestWatchWithUnsafeDelete", func(f *fixture) {
		st.RunTestWatchWithUnsafeDelete(f.ctx, f.t, f.open(), errCorrupt)
	}).on(etcd3Layer),
	notified("RunOptionalTestProgressNotify", func(f *fixture) {
		st.RunOptionalTestProgressNotify(f.ctx, f.t, f.open(), f.increaseRV())
	}).on(etcd3Layer),
	test("RunTestWatchWithoutPrevKVReverseError", func(f *fixture) {
		errKey := errors.New("not a key of this resource")
		store, err := etcd3.Open(new(etcd3.Pool), etcd3.Config{
			Storage:        &testenv.Pods(testenv.StartEtcd(f.t).Transport()).Config,
			ResourcePrefix: f.resource.Prefix,
			NewFunc:        testenv.NewPod,
			ReverseKeyFunc: func(string) (string, string, error) { return "", "", errKey },
		})
		expect.NoError(f.t, err)
		f.t.Cleanup(store.Close)
		st.RunTestWatchWithoutPrevKVReverseError(f.ctx, f.t, store, errKey)
	}).on(etcd3Layer),
}

var modelTests = []upstreamTest{
	test("RunTestCorrectness", func(f *fixture) {
		compact := f.open().compaction()
		correctness.RunTestCorrectness(f.ctx, f.t, f, f.resource.Config.Prefix, f.resource.Key, func(ctx context.Context, t *testing.T, resourceVersion string) {
			// The model allows no list from before a compaction, even at "0", so the cache has to be past it.
			f.MustList(t, testenv.Query{})
			compact(ctx, t, resourceVersion)
		})
	}),
}

func upstreamTests() []upstreamTest {
	return slices.Concat(writeTests, readTests, watchTests, modelTests)
}

// TestUpstream is not parallel itself, so that its subtests that set a feature gate run alone.
func TestUpstream(t *testing.T) {
	for _, l := range append(slices.Clip(layers), backendLayer) {
		for _, u := range upstreamTests() {
			if !u.runsOn(l) {
				continue
			}
			t.Run(path.Join(l.name, u.name, u.variant), func(t *testing.T) {
				if !u.setsGate {
					t.Parallel()
				}
				testenv.SkipIfNotOnKine(t)
				if u.delegated && testenv.Delegated(t) {
					return
				}
				u.run(newFixture(t, l))
			})
		}
	}
}
