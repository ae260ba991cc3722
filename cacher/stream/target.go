package stream

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"path"
	"strings"

	"k8s.io/apimachinery/pkg/api/validate/content"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apiserver/pkg/endpoints/request"
)

// maxTargetBytes bounds one "resource" parameter, and with that its selectors.
const maxTargetBytes = 4096

var requestInfos = request.RequestInfoFactory{APIPrefixes: sets.NewString("api", "apis"), GrouplessAPIPrefixes: sets.NewString("api")}

// target is one "resource" parameter.
type target struct {
	resource *resource
	// info is what the server would make of the same watch as a request of its own.
	info   *request.RequestInfo
	labels labels.Selector
	fields fields.Selector
	// start is where the client is. With an interrupted snapshot, stale says that it holds part of one.
	start cursor
	stale bool
}

func (c catalog) parseTarget(text string) (*target, error) {
	if len(text) > maxTargetBytes {
		return nil, fmt.Errorf("it is longer than %d bytes", maxTargetBytes)
	}
	collectionPath, rawQuery, _ := strings.Cut(text, "?")
	query, err := parseQuery(rawQuery, "labelSelector", "fieldSelector", "resourceVersion")
	if err != nil {
		return nil, err
	}
	t := &target{}
	if t.start.revision, err = parseResourceVersion(query.Get("resourceVersion")); err != nil {
		return nil, err
	}
	if t.labels, err = labels.Parse(query.Get("labelSelector")); err != nil {
		return nil, fmt.Errorf("labelSelector: %w", err)
	}
	if t.fields, err = fields.ParseSelector(query.Get("fieldSelector")); err != nil {
		return nil, fmt.Errorf("fieldSelector: %w", err)
	}
	query.Set("watch", "true")
	t.info, err = requestInfos.NewRequestInfo(&http.Request{Method: http.MethodGet, URL: &url.URL{Path: collectionPath, RawQuery: query.Encode()}})
	if err != nil {
		return nil, err
	}
	if t.resource, err = c.find(t.info); err != nil {
		return nil, err
	}
	t.fields, err = t.fields.Transform(func(field, value string) (string, string, error) {
		return t.resource.convertor.ConvertFieldLabel(t.resource.kind, field, value)
	})
	if err != nil {
		return nil, fmt.Errorf("fieldSelector: %w", err)
	}
	return t, nil
}

func (c catalog) find(info *request.RequestInfo) (*resource, error) {
	scope := ""
	if info.Namespace != "" {
		if problems := content.IsPathSegmentName(info.Namespace); len(problems) > 0 {
			return nil, fmt.Errorf("invalid namespace %q: %s", info.Namespace, strings.Join(problems, ", "))
		}
		scope = "namespaces/" + info.Namespace
	}
	if !info.IsResourceRequest || info.Path != path.Join("/", info.APIPrefix, info.APIGroup, info.APIVersion, scope, info.Resource) {
		return nil, errors.New("want the path of a collection, such as /apis/GROUP/VERSION/namespaces/NAMESPACE/RESOURCE")
	}
	version := schema.GroupVersion{Group: info.APIGroup, Version: info.APIVersion}
	r := c[version.WithResource(info.Resource)]
	switch {
	case r == nil:
		return nil, fmt.Errorf("unknown resource %q in %s", info.Resource, version)
	case info.Namespace != "" && !r.NamespaceScoped():
		return nil, fmt.Errorf("%s are not namespaced", info.Resource)
	}
	return r, nil
}
