package watchcache_test

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/watchcache"
)

func Example() {
	cache := watchcache.New(watchcache.Config{
		Resource: schema.GroupResource{Resource: "buoys"},
		Prefix:   "/buoys/",
		NewFunc:  func() runtime.Object { return &metav1.PartialObjectMetadata{} },
		GetAttrs: storage.DefaultClusterScopedAttr,
		ReadError: func(failures iter.Seq2[string, error]) (all error) {
			for key, err := range failures {
				all = errors.Join(all, fmt.Errorf("%s: %w", key, err))
			}
			return all
		},
		Budget:           watchcache.NewBudget(1<<20, time.Minute),
		HistoryWindow:    time.Minute,
		HistoryMaxEvents: 100,
		BookmarkInterval: time.Minute,
		MaxWatchers:      10,
	})
	defer cache.Close(nil)
	red, err := cache.NewEntry("/buoys/red", 7, 0, &metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{Name: "red", ResourceVersion: "7"}})
	if err != nil {
		panic(err)
	}
	cache.Load([]*watchcache.Entry{red})
	cache.Start(10)

	w, err := cache.Watch(context.Background(), watchcache.WatchRequest{Selector: cache.Everything(), Initial: true, EndBookmark: true})
	if err != nil {
		panic(err)
	}
	defer w.Stop()
	if err := cache.Apply([]watchcache.Change{{Key: "/buoys/red", Revision: 11}}, 11); err != nil {
		panic(err)
	}
	for range 3 {
		event := <-w.ResultChan()
		fmt.Println(event.Type, event.Object.(metav1.Object).GetResourceVersion())
	}
	// Output:
	// ADDED 7
	// BOOKMARK 10
	// DELETED 11
}
