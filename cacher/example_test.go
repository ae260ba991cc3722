package cacher_test

import (
	"fmt"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/server"

	"github.com/crowsnest/crowsnest/cacher"
)

func ExampleInstall() {
	config := server.NewConfig(serializer.NewCodecFactory(runtime.NewScheme()))
	// A real server has its getters from EtcdOptions.ApplyTo.
	config.RESTOptionsGetter = generic.RESTOptions{}
	var customResources generic.RESTOptionsGetter = generic.RESTOptions{}

	caches, err := cacher.Install(config)
	if err != nil {
		panic(err)
	}
	customResources = caches.Wrap(customResources)

	same, err := cacher.Of(customResources)
	fmt.Println(same == caches, err)
	// Output: true <nil>
}

func ExampleWrap() {
	config := server.NewConfig(serializer.NewCodecFactory(runtime.NewScheme()))
	// A real server has its getter from EtcdOptions.ApplyTo.
	config.RESTOptionsGetter = generic.RESTOptions{}

	config.RESTOptionsGetter = cacher.Wrap(config.RESTOptionsGetter, cacher.WithMemoryBudget(256<<20))

	caches, err := cacher.Of(config.RESTOptionsGetter)
	if err != nil {
		panic(err)
	}
	config.AddReadyzChecks(caches.ReadyzCheck())
	fmt.Println(caches.Status().Memory.Budget>>20, "MiB")
	// Output: 256 MiB
}

func ExampleDecorator() {
	options := generic.RESTOptions{ResourcePrefix: "widgets", Decorator: cacher.Decorator(cacher.WithMaxWatchers(-1))}

	// The registry makes this call when it sets a resource up, and passes the error on.
	_, _, err := options.Decorator(options.StorageConfig, "/widgets", nil, nil, nil, nil, nil, nil, nil)
	fmt.Println(err)
	// Output: cacher.WithMaxWatchers must be at least 1, got -1
}
