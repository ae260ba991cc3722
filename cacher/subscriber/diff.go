package subscriber

import (
	"maps"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"

	"github.com/crowsnest/crowsnest/cacher"
)

// version names one stored value of a key.
type version struct {
	uid      types.UID
	revision int64
}

// reported is all that a subscription remembers of an object, beside its key.
type reported struct {
	version
	// content is zero for a handler that takes no updates.
	content digest
}

// shows reports whether an object of the same version also has the same content.
func shows[T Object](obj Object, r reported) bool {
	return r.content == 0 || digestOf(own[T](obj)) == r.content
}

// identify clones the strings, which may point into the cache's copy of the whole object.
func identify(obj Object) (string, version) {
	key := strings.Clone(cache.MetaObjectToName(obj).String())
	return key, version{uid: types.UID(strings.Clone(string(obj.GetUID()))), revision: revisionOf(obj.GetResourceVersion())}
}

// revisionOf is for resource versions that storage has made, which are always numbers.
func revisionOf(resourceVersion string) int64 {
	revision, _ := strconv.ParseInt(resourceVersion, 10, 64)
	return revision
}

// diff is how the selection at one revision differs from what a handler knows.
//
// It is complete before the handler hears of it. A slow handler could otherwise lose its watch
// halfway through every snapshot, and never learn of the later keys or of any deletion.
type diff[T Object] struct {
	revision int64
	// changed has the new and the updated objects, which share their content with the cache.
	changed []Object
	// gone starts as all that is known, and loses each object that still exists.
	gone map[string]reported
}

func newDiff[T Object](known map[string]reported) *diff[T] { return &diff[T]{gone: maps.Clone(known)} }

func (d *diff[T]) add(obj Object) {
	key, now := identify(obj)
	if before, ok := d.gone[key]; ok && before.uid == now.uid {
		delete(d.gone, key)
		if before.revision == now.revision && shows[T](obj, before) {
			return
		}
	}
	if cached, ok := obj.(cacher.EventObject); ok {
		// The copy is only a reference to the cache's entry, while the original may hold it unpacked.
		obj = cached.DeepCopyObject().(Object)
	}
	d.changed = append(d.changed, obj)
}
