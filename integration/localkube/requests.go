package localkube

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"path"
	"time"

	apiextensionsv1 "k8s.io/apiextensions-api/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// Get returns the body of a successful response. Any other is an API status error.
func (s *Server) Get(ctx context.Context, path string) ([]byte, error) {
	return s.do(ctx, http.MethodGet, path, nil)
}

// Create posts an object to a collection.
func (s *Server) Create(ctx context.Context, path string, object runtime.Object) error {
	body, err := json.Marshal(object)
	if err == nil {
		_, err = s.do(ctx, http.MethodPost, path, body)
	}
	return err
}

func (s *Server) do(ctx context.Context, method, path string, body []byte) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, method, s.URL+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", runtime.ContentTypeJSON)
	response, err := s.Client.Do(request)
	if err != nil {
		return nil, err
	}
	defer func() { _ = response.Body.Close() }()
	answer, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode >= http.StatusMultipleChoices {
		err = fmt.Errorf("%s %s: %w: %s", method, path,
			errors.NewGenericServerResponse(response.StatusCode, method, schema.GroupResource{}, "", "", 0, false), answer)
	}
	return answer, err
}

// Await repeats Get until it succeeds, the server exits or ctx ends.
func (s *Server) Await(ctx context.Context, path string) ([]byte, error) {
	for {
		body, err := s.Get(ctx, path)
		if err == nil {
			return body, nil
		}
		select {
		case <-s.exited:
			return nil, fmt.Errorf("the server exited (%v) before it served %s", s.exitErr, path)
		case <-ctx.Done():
			return nil, fmt.Errorf("%w; the last attempt gave: %w", ctx.Err(), err)
		case <-time.After(100 * time.Millisecond):
		}
	}
}

// AwaitReady waits for /readyz, and for the namespace default, which the server creates in the background.
func (s *Server) AwaitReady(ctx context.Context) error {
	_, err := s.Await(ctx, "/readyz")
	if err == nil {
		_, err = s.Await(ctx, "/api/v1/namespaces/default")
	}
	return err
}

// Define makes sure that there is a namespaced custom resource of the given kind, and waits until
// its cache is filled. Its objects may hold anything, and can be selected by spec.nodeName.
func (s *Server) Define(ctx context.Context, kind schema.GroupVersionKind) error {
	resource, _ := meta.UnsafeGuessKindToResource(kind)
	open := func(property string, value apiextensionsv1.JSONSchemaProps) apiextensionsv1.JSONSchemaProps {
		return apiextensionsv1.JSONSchemaProps{Type: "object", XPreserveUnknownFields: new(true), Properties: map[string]apiextensionsv1.JSONSchemaProps{property: value}}
	}
	err := s.Create(ctx, "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &apiextensionsv1.CustomResourceDefinition{
		ObjectMeta: metav1.ObjectMeta{Name: resource.GroupResource().String()},
		Spec: apiextensionsv1.CustomResourceDefinitionSpec{
			Group: kind.Group,
			Scope: apiextensionsv1.NamespaceScoped,
			Names: apiextensionsv1.CustomResourceDefinitionNames{Kind: kind.Kind, Plural: resource.Resource},
			Versions: []apiextensionsv1.CustomResourceDefinitionVersion{{
				Name: kind.Version, Served: true, Storage: true,
				Schema:           &apiextensionsv1.CustomResourceValidation{OpenAPIV3Schema: new(open("spec", open("nodeName", apiextensionsv1.JSONSchemaProps{Type: "string"})))},
				SelectableFields: []apiextensionsv1.SelectableField{{JSONPath: ".spec.nodeName"}},
			}},
		},
	})
	if err != nil && !errors.IsAlreadyExists(err) {
		return err
	}
	// With a limit, etcd would answer while the cache still refuses watches. An empty namespace keeps the answer small.
	_, err = s.Await(ctx, path.Join("/apis", kind.Group, kind.Version, "namespaces", "empty", resource.Resource)+"?resourceVersion=0")
	return err
}
