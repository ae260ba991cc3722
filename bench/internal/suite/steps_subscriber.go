package suite

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"github.com/crowsnest/crowsnest/bench/internal/check"
	"github.com/crowsnest/crowsnest/bench/internal/report"
	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/cacher/subscriber"
)

// A controller is an event handler in the server's process, which tallies what it is told.
type controller struct {
	mu             sync.Mutex // guards the fields below
	added, updated check.Tally
}

func (c *controller) OnAdd(obj any, _ bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.added.Add(stampOf(obj.(metav1.Object)))
}

func (c *controller) OnUpdate(_, obj any) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.updated.Add(stampOf(obj.(metav1.Object)))
}

func (c *controller) OnDelete(any) {}

func (c *controller) tallies() (added, updated check.Tally) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.added, c.updated
}

func stampOf(obj metav1.Object) check.Stamp {
	for _, value := range obj.GetAnnotations() {
		if stamp, _, found := check.Cut([]byte(value)); found {
			return stamp
		}
	}
	return check.Stamp{}
}

// inProcess gives one handler to a loopback informer on stock, or to a subscriber on Crowsnest.
func inProcess(t *trial) error {
	want, err := t.contents()
	if err != nil {
		return err
	}
	before, c := liveHeap(), &controller{}
	ctx, stop := context.WithTimeout(context.Background(), 5*time.Minute)
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()
	attach := t.subscribe
	if t.Contender == report.Stock {
		attach = t.inform
	}
	syncing, err := t.measure("sync", func() error {
		synced, err := attach(ctx, c, &running)
		return errors.Join(err, until(ctx, func() bool { return err != nil || synced() }))
	})
	if err != nil {
		return err
	}
	heap := liveHeap() - before

	// The handler must also get what follows.
	stamps, err := t.write(t.paced(200, 100, t.Dataset.Objects))
	if err != nil {
		return err
	}
	if err := until(ctx, func() bool { _, updated := c.tallies(); return updated.Count >= len(stamps) }); err != nil {
		return fmt.Errorf("waiting for the updates: %w", err)
	}
	added, updated := c.tallies()
	if err := errors.Join(added.SameVersions(want), updated.SameOrder(check.TallyOf(stamps...))); err != nil {
		return err
	}
	return t.record(heap, syncing.cpu)
}

func until(ctx context.Context, done func() bool) error {
	return wait.PollUntilContextCancel(ctx, 5*time.Millisecond, true, func(context.Context) (bool, error) { return done(), nil })
}

func (t *trial) subscribe(ctx context.Context, c *controller, running *sync.WaitGroup) (cache.InformerSynced, error) {
	caches, err := cacher.Of(t.server.Getter)
	if err != nil {
		return nil, err
	}
	source, err := subscriber.For[*corev1.Pod](caches, t.server.Store.DefaultQualifiedResource)
	if err != nil {
		return nil, err
	}
	subscription, err := source.AddEventHandler(ctx, subscriber.Config{}, c)
	if err != nil {
		return nil, err
	}
	running.Go(func() { <-subscription.Done() })
	return subscription.HasSynced, nil
}

// inform connects as a server's loopback client does: TLS, no compression, and protobuf.
func (t *trial) inform(ctx context.Context, c *controller, running *sync.WaitGroup) (cache.InformerSynced, error) {
	listener := httptest.NewUnstartedServer(t.server)
	listener.EnableHTTP2 = true
	listener.StartTLS()
	running.Go(func() {
		<-ctx.Done()
		listener.CloseClientConnections()
		listener.Close()
	})
	client := listener.Client()
	client.Transport.(*http.Transport).DisableCompression = true
	config := &rest.Config{Host: listener.URL, QPS: -1, ContentConfig: rest.ContentConfig{ContentType: protobufFormat}}

	objects, err := kubernetes.NewForConfigAndClient(config, client)
	if err != nil {
		return nil, err
	}
	informer := coreinformers.NewPodInformer(objects, metav1.NamespaceAll, 0, cache.Indexers{})
	registration, err := informer.AddEventHandler(c)
	if err != nil {
		return nil, err
	}
	running.Go(func() { informer.RunWithContext(ctx) })
	return registration.HasSynced, nil
}
