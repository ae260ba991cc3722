// Package docking is a controller that keeps each Ship's Docked condition true to its Harbor.
//
// It reads through Crowsnest's subscribers, where another would run two informers, and writes
// through the API like any client. Every replica may run it: writes are conditional on the
// resource version, and replicas come to the same result.
package docking

import (
	"context"
	"fmt"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/cacher/subscriber"
	"github.com/crowsnest/crowsnest/example/api/v1alpha1"
)

const (
	name    = "docking"
	workers = 2
)

// task is a Ship to look at or, if harbor is set, all the Ships that are bound for one.
type task struct{ namespace, ship, harbor string }

type controller struct {
	ships   *subscriber.Source[*v1alpha1.Ship]
	harbors *subscriber.Source[*v1alpha1.Harbor]
	client  dynamic.NamespaceableResourceInterface
	queue   workqueue.TypedRateLimitingInterface[task]
}

// Run runs the controller until ctx ends. An error means that it could not start.
func Run(ctx context.Context, cache *cacher.Cacher, loopback *rest.Config) error {
	client, err := dynamic.NewForConfig(loopback)
	if err != nil {
		return err
	}
	c := &controller{client: client.Resource(v1alpha1.Ships)}
	if c.ships, err = subscriber.For[*v1alpha1.Ship](cache, v1alpha1.Ships.GroupResource()); err != nil {
		return err
	}
	if c.harbors, err = subscriber.For[*v1alpha1.Harbor](cache, v1alpha1.Harbors.GroupResource()); err != nil {
		return err
	}
	var running sync.WaitGroup
	defer running.Wait()
	c.queue = workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedControllerRateLimiter[task]())
	defer c.queue.ShutDown()

	ships, err := c.ships.Subscribe(ctx, subscriber.Config{Name: name}, subscriber.Handler[*v1alpha1.Ship]{
		OnAdd:    c.enqueueShip,
		OnUpdate: func(_, ship *v1alpha1.Ship) { c.enqueueShip(ship) },
	})
	if err != nil {
		return err
	}
	defer ships.Stop()
	harbors, err := c.harbors.Subscribe(ctx, subscriber.Config{Name: name}, subscriber.Handler[*v1alpha1.Harbor]{
		OnAdd:    c.enqueueHarbor,
		OnUpdate: func(_, harbor *v1alpha1.Harbor) { c.enqueueHarbor(harbor) },
		OnDelete: c.enqueueHarbor,
	})
	if err != nil {
		return err
	}
	// A Harbor that a worker reads before this could vanish without the handler ever hearing of it.
	if harbors.WaitForSync(ctx) == nil {
		for range workers {
			running.Go(func() { c.work(ctx) })
		}
	}
	<-ships.Done()
	<-harbors.Done()
	return nil
}

func (c *controller) enqueueShip(ship *v1alpha1.Ship) {
	c.queue.Add(task{namespace: ship.Namespace, ship: ship.Name})
}

func (c *controller) enqueueHarbor(harbor *v1alpha1.Harbor) { c.queue.Add(task{harbor: harbor.Name}) }

// recheck covers a Harbor that came and went while its subscription was resynchronizing: a
// worker may have read it, although no handler hears of it.
const recheck = 5 * time.Minute

func (c *controller) work(ctx context.Context) {
	for {
		t, shutDown := c.queue.Get()
		if shutDown {
			return
		}
		// After these two, an event for the Ship is on its way.
		if err := c.do(ctx, t); err == nil || apierrors.IsConflict(err) || apierrors.IsNotFound(err) {
			c.queue.Forget(t)
			if err == nil && t.ship != "" {
				c.queue.AddAfter(t, recheck)
			}
		} else if ctx.Err() == nil {
			klog.FromContext(ctx).Error(err, "Docking failed and will be retried", "ship", klog.KRef(t.namespace, t.ship), "harbor", t.harbor)
			c.queue.AddRateLimited(t)
		}
		c.queue.Done(t)
	}
}

func (c *controller) do(ctx context.Context, t task) error {
	if t.harbor == "" {
		return c.reconcile(ctx, t.namespace, t.ship)
	}
	ships, err := c.ships.List(ctx, subscriber.Selection{Fields: fields.OneTermEqualSelector(v1alpha1.ShipHarborField, t.harbor)})
	for _, ship := range ships {
		c.enqueueShip(ship)
	}
	return err
}

func (c *controller) reconcile(ctx context.Context, namespace, shipName string) error {
	ship, err := c.ships.Get(ctx, namespace, shipName)
	if err != nil {
		return err
	}
	docked, err := c.docked(ctx, ship)
	if err != nil {
		return err
	}
	// Unlike a lister's object, this one is a copy, and may be modified.
	if !meta.SetStatusCondition(&ship.Status.Conditions, docked) && ship.Status.ObservedGeneration == ship.Generation {
		return nil
	}
	ship.Status.ObservedGeneration = ship.Generation
	ship.SetGroupVersionKind(v1alpha1.GroupVersion.WithKind("Ship"))
	content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(ship)
	if err != nil {
		return err
	}
	_, err = c.client.Namespace(namespace).UpdateStatus(ctx, &unstructured.Unstructured{Object: content}, metav1.UpdateOptions{FieldManager: name})
	return err
}

func (c *controller) docked(ctx context.Context, ship *v1alpha1.Ship) (metav1.Condition, error) {
	condition := metav1.Condition{Type: v1alpha1.ShipDocked, Status: metav1.ConditionFalse, ObservedGeneration: ship.Generation}
	if ship.Spec.Harbor == "" {
		condition.Reason, condition.Message = "AtSea", "The ship is bound for no harbor."
		return condition, nil
	}
	switch harbor, err := c.harbors.Get(ctx, "", ship.Spec.Harbor); {
	case apierrors.IsNotFound(err):
		condition.Reason, condition.Message = "NoSuchHarbor", fmt.Sprintf("There is no harbor %s.", ship.Spec.Harbor)
	case err != nil:
		return condition, err
	case harbor.Spec.Closed:
		condition.Reason, condition.Message = "HarborClosed", fmt.Sprintf("The harbor %s is closed.", harbor.Name)
	default:
		condition.Status = metav1.ConditionTrue
		condition.Reason, condition.Message = "InHarbor", fmt.Sprintf("The ship lies in %s.", harbor.Name)
	}
	return condition, nil
}
