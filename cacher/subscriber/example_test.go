package subscriber_test

import (
	"context"
	"fmt"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"

	"github.com/crowsnest/crowsnest/cacher/subscriber"
)

func ExampleSource_Subscribe() {
	// A server gets this from cacher.Of(config.RESTOptionsGetter).
	caches, stop := serverWithPods("default/web", "kube-system/dns")
	defer stop()
	ctx := context.Background()

	pods, err := subscriber.For[*example.Pod](caches, schema.GroupResource{Resource: "pods"})
	if err != nil {
		panic(err)
	}
	config := subscriber.Config{Name: "greeter", Selection: subscriber.Selection{Namespace: "default"}}
	subscription, err := pods.Subscribe(ctx, config, subscriber.Handler[*example.Pod]{
		OnAdd:    func(pod *example.Pod) { fmt.Println("added", pod.Name) },
		OnSynced: func() { fmt.Println("synced") },
	})
	if err != nil {
		panic(err)
	}
	defer subscription.Stop()
	if err := subscription.WaitForSync(ctx); err != nil {
		panic(err)
	}
	// Output:
	// added web
	// synced
}

func ExampleSource_AddEventHandler() {
	caches, stop := serverWithPods("default/web")
	defer stop()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	queue := workqueue.NewTyped[cache.ObjectName]()
	defer queue.ShutDown()

	pods, err := subscriber.For[*example.Pod](caches, schema.GroupResource{Resource: "pods"})
	if err != nil {
		panic(err)
	}
	enqueue := func(obj any) {
		if name, err := cache.DeletionHandlingObjectToName(obj); err == nil {
			queue.Add(name)
		}
	}
	_, err = pods.AddEventHandler(ctx, subscriber.Config{}, cache.ResourceEventHandlerFuncs{
		AddFunc:    enqueue,
		UpdateFunc: func(_, obj any) { enqueue(obj) },
		DeleteFunc: enqueue,
	})
	if err != nil {
		panic(err)
	}

	name, _ := queue.Get()
	defer queue.Done(name)
	pod, err := pods.Get(ctx, name.Namespace, name.Name)
	if err != nil {
		panic(err)
	}
	fmt.Println("reconciling", pod.Name)
	// Output: reconciling web
}
