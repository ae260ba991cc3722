package etcd3

import (
	"errors"
	"fmt"
	"iter"
	"net/http"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/storage"
)

// The wording of these errors is the stock server's, because clients and upstream's tests match on it.

// corruptError marks a value that cannot be read however often it is tried.
type corruptError struct {
	problem  string
	revision int64
	cause    error
}

func (e *corruptError) Error() string {
	return fmt.Sprintf("%s revision=%d: %v", e.problem, e.revision, e.cause)
}

func (e *corruptError) Unwrap() error { return e.cause }

// maxReportedKeys bounds the causes in one error.
const maxReportedKeys = 100

// readFailures gathers the corrupt values of one list, so that a single answer names them all.
type readFailures []metav1.StatusCause

// add returns nil if the list should read on, to find more, and otherwise its answer.
func (f *readFailures) add(resource schema.GroupResource, etcdKey string, err error) error {
	corrupt, ok := errors.AsType[*corruptError](err)
	switch {
	case !ok && len(*f) == 0:
		return err
	case !ok:
		*f = append(*f, metav1.StatusCause{Type: metav1.CauseTypeUnexpectedServerResponse, Message: err.Error()})
		return f.err(resource)
	}
	*f = append(*f, metav1.StatusCause{Type: metav1.CauseTypeUnexpectedServerResponse, Field: etcdKey, Message: storage.NewCorruptObjError(etcdKey, corrupt).Error()})
	if len(*f) < maxReportedKeys {
		return nil
	}
	*f = append(*f, metav1.StatusCause{Type: metav1.CauseTypeTooMany, Message: "too many errors, the list is truncated"})
	return f.err(resource)
}

func (f readFailures) err(resource schema.GroupResource) error {
	if len(f) == 0 {
		return nil
	}
	message := fmt.Sprintf("failed to read one or more %s from the storage: %s", resource, f[0].Message)
	others := len(f) - 1
	if f[others].Field == "" {
		others--
	}
	if others > 0 {
		message += fmt.Sprintf(" (and %d more)", others)
	}
	err := storeReadError(message)
	err.ErrStatus.Details = &metav1.StatusDetails{Group: resource.Group, Kind: resource.Resource, Name: "list", Causes: f}
	return err
}

// ReadError implements feed.Source. It is the error of a list which reads the keys from etcd, but always names one.
func (s *Store) ReadError(failures iter.Seq2[string, error]) error {
	var all readFailures
	for key, err := range failures {
		if _, corrupt := errors.AsType[*corruptError](err); !corrupt && !storage.IsInternalError(err) {
			err = fmt.Errorf("%w (key %q)", err, s.backendPrefix+key)
		}
		if err := all.add(s.resource, s.backendPrefix+key, err); err != nil {
			return err
		}
	}
	return all.err(s.resource)
}

func storeReadError(message string) *apierrors.StatusError {
	return &apierrors.StatusError{ErrStatus: metav1.Status{
		Status:  metav1.StatusFailure,
		Code:    http.StatusInternalServerError,
		Reason:  metav1.StatusReasonStoreReadError,
		Message: message,
	}}
}

// expiredList answers a list at a compacted revision. One that continues from resumeKey gets
// a token with which it can go on at the latest revision.
func expiredList(resumeKey, prefix string) error {
	if resumeKey == "" {
		return apierrors.NewResourceExpired("The resourceVersion for the provided list is too old.")
	}
	err := apierrors.NewResourceExpired("The provided continue parameter is too old to display a consistent list result. " +
		"You can start a new list without the continue parameter, or use the continue token in this response to retrieve the remainder of the results. " +
		"Continuing with the provided token results in an inconsistent list - objects that were created, modified, or deleted " +
		"between the time the first chunk was returned and now may show up in the list.")
	token, tokenErr := storage.EncodeContinue(resumeKey, prefix, -1)
	if tokenErr != nil {
		return tokenErr
	}
	err.ErrStatus.Continue = token
	return err
}
