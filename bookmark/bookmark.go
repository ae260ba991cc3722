// Package bookmark builds bookmark events, and decides when each watcher's next one is due.
//
// A bookmark at a revision promises that every matching change up to it has been sent. Keeping
// that promise is up to the caller; a [Schedule] only knows about time.
package bookmark

import (
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage"
)

// At makes a bookmark out of an empty object of the watched type. If the object has no metadata
// to carry the revision, the result is an error event.
func At(empty runtime.Object, revision int64) watch.Event {
	return event(empty, storage.APIObjectVersioner{}.UpdateObject(empty, uint64(revision)))
}

// InitialEventsEnd is like At, and marks the bookmark as the one that closes the initial events.
func InitialEventsEnd(empty runtime.Object, revision int64) watch.Event {
	if err := storage.AnnotateInitialEventsEndBookmark(empty); err != nil {
		return event(empty, err)
	}
	return At(empty, revision)
}

func event(obj runtime.Object, err error) watch.Event {
	if err != nil {
		status := apierrors.NewInternalError(fmt.Errorf("making a bookmark from %T: %w", obj, err)).Status()
		return watch.Event{Type: watch.Error, Object: &status}
	}
	return watch.Event{Type: watch.Bookmark, Object: obj}
}
