package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"

	"github.com/crowsnest/crowsnest/bench/internal/dataset"
)

// A topic is what a watch covers: a collection, and a field selector.
type topic struct{ path, fields string }

func byName(path, name string) topic { return topic{path, "metadata.name=" + name} }
func podsOf(node int) topic          { return topic{podsPath, "spec.nodeName=" + dataset.NodeName(node)} }

// watches compares what each watch gets with what was written to its topic.
type watches struct {
	running sync.WaitGroup

	mu      sync.Mutex // guards the fields below, and those of each reader that change
	readers []*reader
	written map[topic][]int64
}

type reader struct {
	topic
	watch     watch.Interface
	revisions []int64 // after the initial events
	ended     error
}

func revisionOf(obj metav1.Object) int64 {
	revision, _ := strconv.ParseInt(obj.GetResourceVersion(), 10, 64) // 0 fails the comparison
	return revision
}

// open returns once the watch has had its initial events, of which there must be so many.
func (ws *watches) open(ctx context.Context, client rest.Interface, t topic, initial int) error {
	w, err := client.Get().AbsPath(t.path).VersionedParams(&metav1.ListOptions{
		Watch: true, FieldSelector: t.fields, AllowWatchBookmarks: true, SendInitialEvents: new(true), ResourceVersionMatch: metav1.ResourceVersionMatchNotOlderThan,
	}, scheme.ParameterCodec).Watch(ctx)
	if err != nil {
		return fmt.Errorf("watching %v: %w", t, err)
	}
	added, event := 0, <-w.ResultChan()
	for ; event.Type == watch.Added; event = <-w.ResultChan() {
		added++
	}
	if event.Type != watch.Bookmark || added != initial {
		w.Stop()
		return fmt.Errorf("the watch of %v began with %d objects and %v, want %d and a bookmark", t, added, event, initial)
	}
	r := &reader{topic: t, watch: w}
	ws.mu.Lock()
	defer ws.mu.Unlock()
	ws.readers = append(ws.readers, r)
	ws.running.Go(func() { ws.read(r) })
	return nil
}

func (ws *watches) read(r *reader) {
	for open := true; open; {
		var event watch.Event
		event, open = <-r.watch.ResultChan()
		ws.mu.Lock()
		switch {
		case !open:
			r.ended = cmp.Or(r.ended, errors.New("it was closed"))
		case event.Type == watch.Error:
			r.ended = apierrors.FromObject(event.Object)
		case event.Type != watch.Bookmark:
			r.revisions = append(r.revisions, revisionOf(event.Object.(metav1.Object)))
		}
		ws.mu.Unlock()
	}
}

// wrote notes an event that the watches of the topics must get.
func (ws *watches) wrote(obj metav1.Object, topics ...topic) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if ws.written == nil {
		ws.written = map[topic][]int64{}
	}
	for _, t := range topics {
		ws.written[t] = append(ws.written[t], revisionOf(obj))
	}
}

// check returns the number of events, and fails unless each watch is open and has had its own, once and in order.
func (ws *watches) check() (events int, _ error) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	for _, revisions := range ws.written {
		slices.Sort(revisions)
	}
	for _, r := range ws.readers {
		if want := ws.written[r.topic]; r.ended != nil || !slices.Equal(r.revisions, want) {
			return 0, errors.Join(r.ended, fmt.Errorf("a watch of %v has had %d events, and not exactly the %d that were written", r.topic, len(r.revisions), len(want)))
		}
		events += len(r.revisions)
	}
	return events, nil
}

func (ws *watches) await(ctx context.Context) (events int, err error) {
	_ = wait.PollUntilContextTimeout(ctx, 100*time.Millisecond, 30*time.Second, true, func(context.Context) (bool, error) {
		events, err = ws.check()
		return err == nil, nil
	})
	return events, err
}

func (ws *watches) close() {
	ws.mu.Lock()
	readers := ws.readers
	ws.mu.Unlock()
	for _, r := range readers {
		r.watch.Stop()
	}
	ws.running.Wait()
}

// StartControllers opens their watches of all Pods.
func (c *Cluster) StartControllers(ctx context.Context) error {
	for range controllers {
		client, err := c.connect(c.server.Token)
		if err == nil {
			err = c.watches.open(ctx, client, topic{path: podsPath}, len(c.pods))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// StartNodes opens the watches of every kubelet and proxy, and returns how many those are.
func (c *Cluster) StartNodes(ctx context.Context) (watches int, _ error) {
	const perNode = 5 + configMapsPerNode
	allServices := topic{path: "/api/v1/services"}
	return perNode * len(c.kubelets), each(ctx, len(c.kubelets), func(ctx context.Context, node int) error {
		kubelet := c.kubelets[node]
		proxy, err := c.connect(c.server.TokenOf(proxyUser))
		if err != nil {
			return err
		}
		err = errors.Join(
			c.watches.open(ctx, kubelet, podsOf(node), min(dataset.PerNode, len(c.pods)-node*dataset.PerNode)),
			c.watches.open(ctx, kubelet, byName(nodesPath, dataset.NodeName(node)), 1),
			c.watches.open(ctx, kubelet, allServices, services+1), // The server adds its own.
			c.watches.open(ctx, proxy, allServices, services+1),
			c.watches.open(ctx, proxy, topic{path: slicesPath}, services))
		for i := 0; err == nil && i < configMapsPerNode; i++ {
			err = c.watches.open(ctx, kubelet, byName(inNamespace+"/configmaps", configMapName(node*configMapsPerNode+i)), 1)
		}
		return err
	})
}
