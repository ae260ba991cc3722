package cacher

import (
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// A server replaces a custom resource's storage when its definition changes. The same values may then
// decode to other objects, with new defaults or pruned fields, and no event says so. An informer
// lists again only if the revision that it resumes from is older than the new storage's fill. So:
//
//   - A custom resource has no backfill.
//   - Its bookmarks trail etcd by customBookmarkDelay, and so cannot carry a client past the change.
//   - An event still can, as on stock. So a store that knows its successor ends with 410 the watches
//     that have bookmarks, as an informer's does. The API server's own tests demand that the others
//     close without an error.

// customBookmarkDelay outlasts a replaced storage, which the server keeps for up to twice its request
// timeout. Without Install that is taken to be upstream's default of a minute.
func (c *Cacher) customBookmarkDelay() time.Duration {
	return 2*max(time.Minute, time.Duration(c.requestTimeout.Load())) + 10*time.Second
}

func isCustom(example runtime.Object) bool {
	_, custom := example.(runtime.Unstructured)
	return custom
}

// markReplaced tells the stores of a name that a new one replaces them. It spares those that have
// not been read, since the versions of one resource are all opened before that.
func (c *Cacher) markReplaced(name schema.GroupResource) {
	for _, r := range c.all() {
		if s, cached := r.Storage.(*store); cached && r.name == name && s.wasRead.Load() {
			s.replaced.Store(true)
		}
	}
}

// noteRead is for lists and watches, whose revisions clients resume from.
func (s *store) noteRead() {
	if !s.wasRead.Load() {
		s.wasRead.Store(true)
	}
}
