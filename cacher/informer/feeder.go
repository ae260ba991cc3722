package informer

import (
	"context"
	"strconv"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"

	"github.com/crowsnest/crowsnest/cacher/internal/reflector"
	"github.com/crowsnest/crowsnest/watchcache"
)

// feeder is the informer as a reflector.Store. As with client-go, an object that cannot be converted or
// transformed fails a snapshot, which is tried again, while a change of one is logged and left out.
type feeder informer

func formatRevision(revision int64) string { return strconv.FormatInt(revision, 10) }

func (f *feeder) inShard(e *watchcache.Entry) (bool, error) {
	if f.shard == nil {
		return true, nil
	}
	namespace, name, uid := e.Names()
	return f.shard.Matches(&metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, UID: types.UID(uid)}})
}

func (f *feeder) Replace(_ context.Context, entries map[string]*watchcache.Entry, revision int64) error {
	items := make(map[string]item, len(entries))
	for key, e := range entries {
		if ours, err := f.inShard(e); err != nil {
			return err
		} else if ours {
			items[key] = item{entry: e}
		}
	}
	i := (*informer)(f)
	f.store.writing.Lock()
	defer f.store.writing.Unlock()
	old, err := f.store.replace(items, formatRevision(revision))
	if err != nil {
		return err
	}
	f.revision.Store(revision)
	first := !i.HasSynced()
	for _, change := range reflector.Diff(old, items, same) {
		i.notify(notification{Change: change, initial: first})
	}
	if first {
		close(f.synced.done)
		i.notify(notification{})
	}
	return nil
}

func (f *feeder) Put(ctx context.Context, key string, e *watchcache.Entry) {
	if ours, err := f.inShard(e); err != nil {
		utilruntime.HandleErrorWithContext(ctx, err, "An informer's shard selector has failed")
	} else if ours {
		f.set(ctx, notification{Change: reflector.Change[item]{Key: key, New: item{entry: e}}}, e.Revision())
	}
}

func (f *feeder) Delete(ctx context.Context, key string, revision int64) {
	f.set(ctx, notification{Change: reflector.Change[item]{Key: key}, deletedAt: revision}, revision)
}

func (f *feeder) set(ctx context.Context, n notification, revision int64) {
	f.store.writing.Lock()
	defer f.store.writing.Unlock()
	f.revision.Store(revision)
	var err error
	if n.Old, err = f.store.set(n.Key, n.New, formatRevision(revision)); err != nil {
		utilruntime.HandleErrorWithContext(ctx, err, "An informer has left out a change")
	} else if n.Old.exists() || n.New.exists() {
		(*informer)(f).notify(n)
	}
}

func (f *feeder) Bookmark(revision int64) {
	f.store.Bookmark(formatRevision(revision))
	f.revision.Store(revision)
}
