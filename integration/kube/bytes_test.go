//go:build kube

package kube

import (
	"fmt"
	"io"
	"net/http"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"k8s.io/client-go/discovery"

	"github.com/crowsnest/crowsnest/integration/testenv/program"
	"github.com/crowsnest/crowsnest/internal/expect"
)

var formats = []string{
	"application/json",
	"application/vnd.kubernetes.protobuf, application/json",
	"application/vnd.kubernetes.protobuf;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1",
	"application/json;as=Table;g=meta.k8s.io;v=v1",
	"application/json;pretty=1",
	"application/yaml",
}

// testSameBytes lists every stored resource from two servers on one etcd, where nothing is incidental.
func testSameBytes(t *testing.T, theirs, ours *server) {
	addBulk(t, ours)
	for _, collection := range storedCollections(t, ours) {
		for _, format := range formats {
			// A write between the two lists, such as a server's renewal of its lease, changes their version.
			program.Eventually(t, func() error {
				want, wantErr := theirs.list(t, collection, format)
				got, err := ours.list(t, collection, format)
				if wantErr != nil || err != nil || got != want {
					return fmt.Errorf("%s as %s: errors %v and %v (-stock +Crowsnest):\n%.4000s", collection, format, wantErr, err, cmp.Diff(want, got))
				}
				return nil
			})
		}
	}
	// That has compared shared bytes, behind each of the server's four getters.
	metrics := ours.get(t, "/metrics")
	for _, resource := range []string{"configmaps", "pods", "secrets", "customresourcedefinitions", "charts", "apiservices"} {
		if !regexp.MustCompile(`crowsnest_shared_reads_total\{.*outcome="shared",resource="` + resource + `"\} [1-9]`).Match(metrics) {
			t.Errorf("no list of %s was served from shared bytes", resource)
		}
	}
}

// addBulk makes some collections longer than a batch. The Table of flow schemas is sorted by precedence.
func addBulk(t *testing.T, s *server) {
	var manifest strings.Builder
	for i := range 12 {
		metadata := fmt.Sprintf(`"metadata": {"name": "bulk-%02d", "annotations": {"text": %q}}`, i, strings.Repeat("<bulk> & é\n", 10_000))
		fmt.Fprintf(&manifest, `{"apiVersion": "v1", "kind": "Pod", %s, "spec": {"containers": [{"name": "c", "image": "i"}]}}`, metadata)
		fmt.Fprintf(&manifest, `{"apiVersion": "flowcontrol.apiserver.k8s.io/v1", "kind": "FlowSchema", %s,
			"spec": {"matchingPrecedence": %d, "priorityLevelConfiguration": {"name": "catch-all"}}}`, metadata, 5000-i)
	}
	s.admin.Run(t, "create", "--namespace=pods", "--validate=false", "-f", program.WriteFile(t, manifest.String()))
}

// storedCollections returns the path of each version of each resource that can be watched.
// That leaves out componentstatuses, which the server answers by dialling fixed ports.
func storedCollections(t *testing.T, s *server) (paths []string) {
	client, err := discovery.NewDiscoveryClientForConfigAndClient(s.RESTConfig(), s.Client)
	expect.NoError(t, err)
	_, versions, err := client.ServerGroupsAndResources()
	expect.NoError(t, err)
	for _, version := range versions {
		root := "/apis"
		if version.GroupVersion == "v1" {
			root = "/api"
		}
		for _, resource := range version.APIResources {
			if slices.Contains(resource.Verbs, "watch") {
				paths = append(paths, path.Join(root, version.GroupVersion, resource.Name))
			}
		}
	}
	t.Logf("comparing %d collections", len(paths))
	return paths
}

// list returns the type and the body of the response, and says whether it was compressed.
func (s *server) list(t *testing.T, collection, format string) (string, error) {
	request, err := http.NewRequestWithContext(patience(t), http.MethodGet, s.URL+collection, nil)
	expect.NoError(t, err)
	request.Header.Set("Accept", format)
	response, err := s.Client.Do(request)
	expect.NoError(t, err)
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	expect.NoError(t, err)
	if response.StatusCode != http.StatusOK {
		return "", fmt.Errorf("%s: %s", response.Status, body)
	}
	return fmt.Sprintf("%s, gzip %t\n%s", response.Header.Get("Content-Type"), response.Uncompressed, body), nil
}
