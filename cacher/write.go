package cacher

import (
	"context"
	"errors"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage"
)

// A write starts from the cached object, which saves reading etcd. That object is only a
// suggestion: the transaction compares revisions, and upstream's retry loop reads etcd before it
// lets any refusal stand.
//
// A restore breaks the first of these, because a revision can then name two different values.
// So a suggestion counts only while the feed is intact, which is checked again once the callback
// has run. If it is not, the write starts over from etcd.

var errSuggestionInDoubt = errors.New("the cached object may be from before a restore of etcd")

// suggest returns a copy of the cached object, and the check to make before acting on it.
func (s *store) suggest(key string) (suggestion runtime.Object, intact func() bool) {
	session := s.session()
	if session == nil || !session.feed.Intact() {
		return nil, nil
	}
	if entry := session.cache.Snapshot().Get(key); entry != nil && readable(entry) {
		suggestion = entry.Object()
	}
	return suggestion, func() bool { return session.feed.Intact() && session.ctx.Err() == nil }
}

// GuaranteedUpdate implements storage.Interface.
func (s *store) GuaranteedUpdate(ctx context.Context, key string, destination runtime.Object, ignoreNotFound bool,
	preconditions *storage.Preconditions, tryUpdate storage.UpdateFunc, _ runtime.Object,
) error {
	if suggestion, intact := s.suggest(key); intact != nil {
		checked := func(current runtime.Object, meta storage.ResponseMeta) (runtime.Object, *uint64, error) {
			updated, ttl, err := tryUpdate(current, meta)
			if !intact() {
				err = errSuggestionInDoubt
			}
			return updated, ttl, err
		}
		err := s.etcd.GuaranteedUpdate(ctx, key, destination, ignoreNotFound, preconditions, checked, suggestion)
		if !errors.Is(err, errSuggestionInDoubt) {
			return err
		}
	}
	return s.etcd.GuaranteedUpdate(ctx, key, destination, ignoreNotFound, preconditions, tryUpdate, nil)
}

// Delete implements storage.Interface.
func (s *store) Delete(ctx context.Context, key string, out runtime.Object, preconditions *storage.Preconditions,
	validateDeletion storage.ValidateObjectFunc, _ runtime.Object, opts storage.DeleteOptions,
) error {
	if suggestion, intact := s.suggest(key); intact != nil {
		checked := func(ctx context.Context, current runtime.Object) error {
			err := validateDeletion(ctx, current)
			if !intact() {
				err = errSuggestionInDoubt
			}
			return err
		}
		err := s.etcd.Delete(ctx, key, out, preconditions, checked, suggestion, opts)
		if !errors.Is(err, errSuggestionInDoubt) {
			return err
		}
	}
	return s.etcd.Delete(ctx, key, out, preconditions, validateDeletion, nil, opts)
}
