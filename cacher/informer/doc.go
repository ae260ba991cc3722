// Package informer gives code in an API server's process client-go's informers, fed straight from the cache.
//
// A loopback informer holds a decoded copy of every object. One of these holds a reference to the cache's packed
// entry, and unpacks that for each read and each notification. Generated listers, handlers, index functions and
// transforms work on it unchanged. [New] makes one, [Register] puts one into a SharedInformerFactory, and
// [Constructor] puts some under controller-runtime.
//
// It answers from its last state while the cache is rebuilt or etcd is away, and is never behind what its
// handlers have been told. It lies below the registry, so no authorization applies.
//
// An event goes from the reflector to feeder.go, which puts it into the store (store.go) and then into the
// queue of each handler (listener.go, queue.go). Whoever reads it has it made into an object by unpack.go.
package informer
