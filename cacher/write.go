package cacher

import (
	"context"
	"errors"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage"
)

// A write starts from the cached object, which saves reading the store. That object is only a
// suggestion: the transaction compares revisions, and upstream's retry loop reads the store before it
// lets any refusal stand.
//
// A restore breaks the first of these, because a revision can then name two different values.
// So a suggestion counts only while the feed is intact, which is checked again once the callback
// has run. If it is not, the write starts over from the store.

var errSuggestionInDoubt = errors.New("the cached object may be from before a restore of the store")

// suggest returns a copy of the cached object, and the check to make before acting on it.
func (s *cached) suggest(key string) (suggestion runtime.Object, intact func() bool) {
	session := s.sessions.Current()
	if session == nil || !session.Intact() {
		return nil, nil
	}
	if entry := session.Cache.Snapshot().Get(key); entry != nil && entry.Readable() {
		suggestion = entry.Object()
	}
	return suggestion, session.Intact
}

// GuaranteedUpdate implements storage.Interface.
func (s *cached) GuaranteedUpdate(ctx context.Context, key string, destination runtime.Object, ignoreNotFound bool,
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
		err := s.Source.GuaranteedUpdate(ctx, key, destination, ignoreNotFound, preconditions, checked, suggestion)
		if !errors.Is(err, errSuggestionInDoubt) {
			return err
		}
	}
	return s.Source.GuaranteedUpdate(ctx, key, destination, ignoreNotFound, preconditions, tryUpdate, nil)
}

// Delete implements storage.Interface.
func (s *cached) Delete(ctx context.Context, key string, out runtime.Object, preconditions *storage.Preconditions,
	validateDeletion storage.ValidateObjectFunc, _ runtime.Object, opts storage.DeleteOptions,
) error {
	// An unsafe deletion has to find the stored value unreadable.
	if suggestion, intact := s.suggest(key); intact != nil && !opts.ExpectTransformOrDecodeError {
		checked := func(ctx context.Context, current runtime.Object) error {
			err := validateDeletion(ctx, current)
			if !intact() {
				err = errSuggestionInDoubt
			}
			return err
		}
		err := s.Source.Delete(ctx, key, out, preconditions, checked, suggestion, opts)
		if !errors.Is(err, errSuggestionInDoubt) {
			return err
		}
	}
	return s.Source.Delete(ctx, key, out, preconditions, validateDeletion, nil, opts)
}
