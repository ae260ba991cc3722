package dataset

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/yaml"
)

// Read takes the samples from what kubectl get prints as JSON or YAML: objects, or lists of them.
// If the file holds several kinds, kind says which to take.
func Read(path, kind string) (*Corpus, error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	objects, err := decode(content)
	if err != nil {
		return nil, fmt.Errorf("%s is not the output of kubectl get -o json or -o yaml: %w", path, err)
	}
	samples, err := ofOneKind(objects, kind)
	if err != nil {
		return nil, fmt.Errorf("%s %w", path, err)
	}
	c, err := newCorpus(samples)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	c.Source = fmt.Sprintf("%d × %s in %s (SHA-256 %.4x)", len(samples), c.Kind.Kind, filepath.Base(path), sha256.Sum256(content))
	return c, nil
}

func decode(content []byte) (objects []*unstructured.Unstructured, _ error) {
	documents := yaml.NewYAMLOrJSONDecoder(transform.NewReader(bytes.NewReader(content), unicode.BOMOverride(transform.Nop)), 4096)
	for n := 1; ; n++ {
		var document json.RawMessage
		if err := documents.Decode(&document); errors.Is(err, io.EOF) {
			return objects, nil
		} else if err != nil {
			return nil, err
		}
		found, err := objectsOf(document)
		if err != nil {
			return nil, fmt.Errorf("document %d %w", n, err)
		}
		objects = append(objects, found...)
	}
}

func objectsOf(document []byte) (objects []*unstructured.Unstructured, _ error) {
	if len(document) == 0 || string(document) == "null" {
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

// ofOneKind accepts a kind by its name alone, or as APIVERSION/KIND.
func ofOneKind(objects []*unstructured.Unstructured, kind string) ([]*unstructured.Unstructured, error) {
	byKind := map[string][]*unstructured.Unstructured{}
	for _, object := range objects {
		name := object.GetAPIVersion() + "/" + object.GetKind()
		byKind[name] = append(byKind[name], object)
	}
	var all, chosen []string
	for _, name := range slices.Sorted(maps.Keys(byKind)) {
		all = append(all, fmt.Sprintf("%s (%d)", name, len(byKind[name])))
		if kind == "" || strings.EqualFold(kind, name) || strings.EqualFold(kind, byKind[name][0].GetKind()) {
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
