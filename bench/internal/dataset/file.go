package dataset

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// Read takes the samples from what kubectl get prints as JSON or YAML: objects, or Lists or arrays of them.
// If there are several kinds, kind says which to take. Messages call the input by the given name.
func Read(input io.Reader, name, kind string) (*Corpus, error) {
	content, err := io.ReadAll(input)
	if err != nil {
		return nil, err
	}
	objects, err := decode(content)
	if err != nil {
		return nil, fmt.Errorf("%s is not the output of kubectl get -o json or -o yaml: %w", name, err)
	}
	samples, err := ofOneKind(objects, kind)
	if err != nil {
		return nil, fmt.Errorf("%s %w", name, err)
	}
	c, err := newCorpus(samples)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	c.Source = fmt.Sprintf("%d × %s in %s (SHA-256 %.4x)", len(samples), c.Kind.Kind, name, sha256.Sum256(content))
	return c, nil
}

func decode(content []byte) (objects []*unstructured.Unstructured, _ error) {
	all, err := documents(content)
	if err != nil {
		return nil, err
	}
	for i, document := range all {
		var items []json.RawMessage
		isArray := document[0] == '[' && json.Unmarshal(document, &items) == nil
		if !isArray {
			items = append(items, document)
		}
		for j, item := range items {
			found, err := objectsOf(item)
			if err != nil && isArray {
				return nil, fmt.Errorf("item %d of document %d %w", j+1, i+1, err)
			} else if err != nil {
				return nil, fmt.Errorf("document %d %w", i+1, err)
			}
			objects = append(objects, found...)
		}
	}
	return objects, nil
}

func objectsOf(document []byte) (objects []*unstructured.Unstructured, _ error) {
	if string(document) == "null" {
		return nil, nil
	}
	if document[0] != '{' {
		return nil, errors.New("is neither an object nor a List")
	}
	// Its errors quote the whole document, which may be large or secret.
	decoded, err := runtime.Decode(unstructured.UnstructuredJSONScheme, document)
	switch {
	case runtime.IsMissingKind(err):
		return nil, errors.New("has no kind")
	case err != nil:
		return nil, fmt.Errorf("cannot be decoded: %.200s", err.Error())
	}
	switch decoded := decoded.(type) {
	case *unstructured.Unstructured:
		objects = append(objects, decoded)
	case *unstructured.UnstructuredList:
		for i := range decoded.Items {
			objects = append(objects, &decoded.Items[i])
		}
	}
	for i, object := range objects {
		if kind := object.GroupVersionKind(); kind.Version == "" || kind.Kind == "" || object.GetName() == "" {
			return nil, fmt.Errorf("has an object (number %d, of kind %q) that lacks apiVersion, kind or metadata.name", i+1, object.GetKind())
		}
	}
	return objects, nil
}

// isCalled accepts a kind in the singular or the plural and in any case: alone, as KIND.GROUP, or as APIVERSION/KIND.
func isCalled(kind schema.GroupVersionKind, name string) bool {
	guess, _ := meta.UnsafeGuessKindToResource(kind)
	// The guess is wrong for such kinds as Gateway.
	for _, word := range []string{kind.Kind, guess.Resource, kind.Kind + "s"} {
		for _, form := range []string{word, word + "." + kind.Group, kind.GroupVersion().String() + "/" + word} {
			if strings.EqualFold(name, form) {
				return true
			}
		}
	}
	return false
}

func ofOneKind(objects []*unstructured.Unstructured, kind string) ([]*unstructured.Unstructured, error) {
	byKind := map[string][]*unstructured.Unstructured{}
	for _, object := range objects {
		name := object.GetAPIVersion() + "/" + object.GetKind()
		byKind[name] = append(byKind[name], object)
	}
	var all, chosen []string
	for _, name := range slices.Sorted(maps.Keys(byKind)) {
		all = append(all, fmt.Sprintf("%s (%d)", name, len(byKind[name])))
		if kind == "" || isCalled(byKind[name][0].GroupVersionKind(), kind) {
			chosen = append(chosen, name)
		}
	}
	switch {
	case len(all) == 0:
		return nil, errors.New("holds no objects")
	case len(chosen) != 1:
		return nil, fmt.Errorf("holds %s: choose one of these with -kind", strings.Join(all, ", "))
	}
	return byKind[chosen[0]], nil
}
