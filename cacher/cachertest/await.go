package cachertest

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/crowsnest/crowsnest/cacher"
)

// patience bounds each control, and the opening of a store. Only a hang reaches it.
const patience = time.Minute

// await polls until pending returns nil, or else returns its last error.
func await(ctx context.Context, pending func() error) error {
	var last error
	if wait.PollUntilContextCancel(ctx, time.Millisecond, true, func(context.Context) (bool, error) {
		last = pending()
		return last == nil, nil
	}) != nil {
		return fmt.Errorf("after %v, %w", patience, last)
	}
	return nil
}

// statuses returns those of the stores' resources. Their order lasts until a store comes or goes.
func (f *Fixture) statuses(stores []*store) []cacher.ResourceStatus {
	return slices.DeleteFunc(f.cacher.Status().Resources, func(status cacher.ResourceStatus) bool {
		return !slices.ContainsFunc(stores, func(s *store) bool { return s.name == nameOf(status) })
	})
}

func describe(statuses ...cacher.ResourceStatus) string {
	var texts []string
	for _, status := range statuses {
		text := fmt.Sprintf("the cache of %s is %s at revision %d", nameOf(status), status.State, status.Revision)
		if status.Cause != "" {
			text += " (" + status.Cause + ")"
		}
		texts = append(texts, text)
	}
	return strings.Join(texts, "; ")
}

// awaitReady waits for caches that are filled and have their watch of etcd. They may lag.
func (f *Fixture) awaitReady(ctx context.Context, stores []*store) error {
	return await(ctx, func() error {
		for _, s := range stores {
			if err := s.ReadinessCheck(); err != nil {
				return fmt.Errorf("%w: %s", err, describe(f.statuses([]*store{s})...))
			}
		}
		return nil
	})
}

// awaitCurrent waits for caches that have reached etcd's present revision, and know that they do not lag.
func (f *Fixture) awaitCurrent(ctx context.Context, stores []*store) error {
	if len(stores) == 0 {
		return nil
	}
	revision := f.etcd.revision()
	return await(ctx, func() error {
		for _, status := range f.statuses(stores) {
			if status.State == cacher.StateReady && status.Revision >= revision {
				continue
			}
			for _, s := range stores {
				if err := s.RequestWatchProgress(ctx); err != nil { //nolint:staticcheck // There is no other way to ask.
					return err
				}
			}
			return fmt.Errorf("%s, and etcd at %d", describe(status), revision)
		}
		return nil
	})
}

// awaitRebuilt waits for ready caches other than those that had the statuses before.
func (f *Fixture) awaitRebuilt(ctx context.Context, stores []*store, before []cacher.ResourceStatus) error {
	err := await(ctx, func() error {
		for i, status := range f.statuses(stores) {
			if status.Rebuilds == before[i].Rebuilds {
				return fmt.Errorf("%s, and has not begun to rebuild", describe(status))
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	return f.awaitReady(ctx, stores)
}

// awaitCompacted waits for caches that refuse the revisions before the oldest.
func awaitCompacted(ctx context.Context, stores []*store, oldest int64) error {
	return await(ctx, func() error {
		for _, s := range stores {
			if s.CompactRevision() < oldest {
				return fmt.Errorf("the cache of %s has not heard of the compaction, which takes a CompactionInterval other than 0", s.name)
			}
		}
		return nil
	})
}
