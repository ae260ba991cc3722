// Package example is an aggregated API server on Crowsnest, made to be copied.
//
// It serves Ships (namespaced) and Harbors (cluster-scoped) in the group
// fleet.example.com, and uses nothing but Crowsnest's public API:
//
//	api/v1alpha1           the types and their OpenAPI definitions
//	internal/registry      validation, tables and REST storage
//	internal/docking       a controller on package subscriber
//	internal/live          a web page on package stream
//	internal/standalone    what replaces a cluster: etcd, a credential, first objects
//	server                 options and assembly; server/build.go is all of the Crowsnest wiring
//	cmd/crowsnest-example  the command
//	deploy                 manifests and a Dockerfile
//
// Leave cmd/kube-run out of a copy: it lends internal/standalone to this repository's kube-apiserver.
//
// This package itself holds only the tests, which drive the server as its clients do.
package example
