package reflector

import (
	"fmt"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/validate/content"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/cacher"
)

// Selection is a part of a resource. The zero value is all of it.
type Selection struct {
	Namespace string
	Labels    labels.Selector
	Fields    fields.Selector
}

// Request returns the arguments for a list or watch of the selection in the cache.
func (s Selection) Request(r *cacher.Resource) (string, storage.ListOptions, error) {
	predicate := storage.SelectionPredicate{Label: labels.Everything(), Field: fields.Everything(), GetAttrs: r.GetAttrs}
	if s.Labels != nil {
		predicate.Label = s.Labels
	}
	if s.Fields != nil {
		predicate.Field = s.Fields
	}
	key, err := namespaceKey(r, s.Namespace)
	if err == nil {
		err = checkFields(r, predicate)
	}
	return key, storage.ListOptions{ResourceVersion: fromCache, Predicate: predicate, Recursive: true}, err
}

// checkFields refuses a field that the resource lacks, which would otherwise just match nothing.
func checkFields(r *cacher.Resource, p storage.SelectionPredicate) error {
	if p.Empty() {
		return nil
	}
	if r.GetAttrs == nil {
		return apierrors.NewBadRequest("the resource's registry has no GetAttrs, so it cannot be selected from")
	}
	_, offered, err := r.GetAttrs(r.New())
	if err != nil {
		return nil // It needs a real object to tell.
	}
	for _, term := range p.Field.Requirements() {
		if !offered.Has(term.Field) {
			return apierrors.NewBadRequest(fmt.Sprintf("%q is not a selectable field of %T", term.Field, r.New()))
		}
	}
	return nil
}

// namespaceKey follows the layout of the generic registry's keys.
func namespaceKey(r *cacher.Resource, namespace string) (string, error) {
	if namespace == "" {
		return r.Prefix, nil
	}
	return childKey(r.Prefix, "namespace", namespace)
}

// ObjectKey returns the storage key of an object.
func ObjectKey(r *cacher.Resource, namespace, name string) (string, error) {
	parent, err := namespaceKey(r, namespace)
	if err != nil {
		return "", err
	}
	return childKey(parent, "name", name)
}

func childKey(parent, what, segment string) (string, error) {
	problems := content.IsPathSegmentName(segment)
	if segment == "" {
		problems = []string{"may not be empty"}
	}
	if len(problems) > 0 {
		return "", apierrors.NewBadRequest(fmt.Sprintf("invalid %s %q: %s", what, segment, strings.Join(problems, ", ")))
	}
	return strings.TrimSuffix(parent, "/") + "/" + segment, nil
}
