//go:build kube

package kube

import (
	"encoding/json"
	"fmt"
	"net/url"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/crowsnest/crowsnest/internal/expect"
)

// testPaging lists a collection that is large enough to be compressed, and then deletes a part of it.
func testPaging(t *testing.T, p pair) {
	var (
		manifest       strings.Builder
		all, even, odd []string
	)
	for i := range 45 {
		name := fmt.Sprintf("page-%02d", i)
		if all = append(all, name); i%2 == 0 {
			even = append(even, name)
		} else {
			odd = append(odd, name)
		}
		fmt.Fprintf(&manifest, `{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": %q, "labels": {"even": "%t"}}, "data": {"text": %q}}`,
			name, i%2 == 0, strings.Repeat("<"+name+"> & é\n", 600))
	}
	p.create(t, manifest.String())

	whole := p.run(t, "get", "configmaps", "--output=json", "--chunk-size=0")
	expect.Equal(t, "in pages of 7", p.run(t, "get", "configmaps", "--output=json", "--chunk-size=7"), whole)
	p.prints(t, strings.Join(even, " "), "get", "configmaps", names, "--selector=even=true", "--chunk-size=10")
	p.prints(t, strings.Join(all, " 1 AGE ")+" 1 AGE", "get", "configmaps", "--no-headers", "--chunk-size=10")

	path := "/api/v1/namespaces/" + p.namespace + "/configmaps"
	type listing struct {
		names []string
		next  string
	}
	listings := map[*server]*listing{p.stock: {}, p.crowsnest: {}}
	turnPage := func(s *server, query string) string {
		var page corev1.ConfigMapList
		expect.NoError(t, json.Unmarshal([]byte(s.admin.Run(t, "get", "--raw", path+"?"+query+"&continue="+listings[s].next)), &page))
		for _, item := range page.Items {
			listings[s].names = append(listings[s].names, item.Name)
		}
		listings[s].next = url.QueryEscape(page.Continue)
		return strings.Join(listings[s].names, " ")
	}
	expect.Equal(t, "the first page", p.same(t, "the first page", func(s *server) string { return turnPage(s, "limit=5") }), strings.Join(all[:5], " "))

	watch := p.watch(t, `^ADDED +page-44`, "configmaps", "--chunk-size=10")
	deleted := p.run(t, "delete", "--raw", path+"?labelSelector=even%3Dtrue")
	expect.Equal(t, "items in the answer to the deletion", strings.Count(deleted, `"name":"page-`), len(even))
	p.prints(t, strings.Join(odd, " "), "get", "configmaps", names)
	expect.Equal(t, "the watch", changes(watch(`^DELETED +page-44`)), "ADDED "+strings.Join(all, " ADDED ")+" DELETED "+strings.Join(even, " DELETED "))
	expect.Equal(t, "the list that began before the deletion", p.same(t, "the second page", func(s *server) string { return turnPage(s, "limit=100") }), strings.Join(all, " "))
}
