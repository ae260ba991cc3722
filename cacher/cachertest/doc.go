// Package cachertest puts a unit test's registries on real caches over an etcd in the process, and lets the
// test make those caches lag, rebuild or compact.
//
// [New] returns a generic.RESTOptionsGetter, to use in the place of one with generic.UndecoratedStorage:
//
//	func TestWidgets(t *testing.T) {
//		caches := cachertest.New(t, codecs.LegacyCodec(v1.SchemeGroupVersion))
//		widgets, err := widget.NewREST(scheme, caches)
//		...
//		release := caches.Lag(t)
//		// Writes succeed, but watches and reads at resource version "0" do not show them.
//		release()
//		// Now they do.
//	}
//
// A store is ready when its constructor returns. Informers and subscribers take [Fixture.Cacher]. Each fixture has
// an etcd of its own on loopback, so tests may run in parallel. All of it, with any store that is still
// open, goes away when the test ends.
//
// # Controls
//
//	Sync     the caches show every write so far
//	Lag      they hear of no further write until they are released
//	Rebuild  their watches end with 410, and they are filled again
//	Compact  every revision so far is gone, for exact lists and continue tokens
//
// Each returns when its effect is complete, or fails the test and says why. So call it on the goroutine of
// the test that it is given. The first three act on the resources that they are given, or else on all that have
// a store. All four work at etcd's end of the connection, and the caches react as they do in a server. So
// resources that share their keys in etcd lag and rebuild together.
//
// The controls wait for caches, and not for what follows them. A watcher, an informer or a subscriber hears of a
// change on its own goroutine: receive from its channel, or wait for its handler.
//
// # Other storage options
//
// The options are those of a server with default flags. For a transformer, another codec or any other
// change, edit a resource's options, and keep their Decorator and Transport. They are a getter too:
//
//	options, err := caches.GetRESTOptions(widgetsResource, nil)
//	...
//	options.StorageConfig.Transformer = transformer
//	widgets, err := widget.NewREST(scheme, options)
//
// # Differences from a server
//
//   - A read waits half a second for a lagging cache before it goes to etcd, and not three.
//   - A request that meets a rebuild waits for its end, where a server gives 429 after a second.
//   - Repeated rebuilds do not back off, and etcd is compacted only by [Fixture.Compact].
//   - What the caches log of their state goes to the test's log. gRPC may tell klog that a transport is closing.
//   - There is no cacher.Install, and so no shared bytes. cacher.WithBackend is refused.
//
// This package links etcd's server. Import it only from tests.
package cachertest
