package registry

import (
	"context"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/endpoints/request"
	genericregistry "k8s.io/apiserver/pkg/registry/generic/registry"
	"k8s.io/apiserver/pkg/registry/rest"

	"github.com/crowsnest/crowsnest/cacher/cachertest"
	"github.com/crowsnest/crowsnest/example/api/v1alpha1"
	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestShipsAreSelectedByHarbor(t *testing.T) {
	t.Parallel()
	caches, ships := newShips(t)
	ships.create("albatross", "bergen")
	petrel := ships.create("petrel", "lisbon")
	caches.Sync(t)
	expect.Equal(t, "ships in bergen", ships.cachedIn("bergen"), []string{"albatross"})

	events := ships.watch("bergen", petrel.ResourceVersion)
	petrel.Spec.Harbor = "bergen"
	petrel = ships.mustUpdate(ships.store, petrel)
	expectEvent(t, events, watch.Added, "petrel")
	petrel.Spec.Harbor = ""
	ships.mustUpdate(ships.store, petrel)
	expectEvent(t, events, watch.Deleted, "petrel")
}

// An update starts from the cache's copy. What the strategies keep must come from etcd's all the same.
func TestUpdatesKeepWhatALaggingCacheHasNotSeen(t *testing.T) {
	t.Parallel()
	caches, ships := newShips(t)
	stale := ships.create("tern", "bergen")
	release := caches.Lag(t)

	ship := stale.DeepCopyObject().(*v1alpha1.Ship)
	ship.Status.ObservedGeneration = 1
	ship = ships.mustUpdate(newShipStatus(ships.store), ship)
	ship.Spec.Harbor, ship.Status = "lisbon", v1alpha1.ShipStatus{}
	ship = ships.mustUpdate(ships.store, ship)
	expect.Equal(t, "the generation", ship.Generation, 2)
	expect.Equal(t, "the observed generation", ship.Status.ObservedGeneration, 1)

	stale.Spec.Crew = 9
	if _, err := ships.update(ships.store, stale); !apierrors.IsConflict(err) {
		t.Errorf("an update of the cache's version gave %v, want a conflict", err)
	}
	expect.Equal(t, "ships in bergen, to the lagging cache", ships.cachedIn("bergen"), []string{"tern"})
	release()
	expect.Equal(t, "ships in bergen", ships.cachedIn("bergen"), nil)
	expect.Equal(t, "ships in lisbon", ships.cachedIn("lisbon"), []string{"tern"})
}

func TestAClientListsAndWatchesAgainAfterARebuild(t *testing.T) {
	t.Parallel()
	caches, ships := newShips(t)
	events := ships.watch("bergen", ships.create("albatross", "bergen").ResourceVersion)

	caches.Rebuild(t)
	if event := <-events; event.Type != watch.Error || !apierrors.IsResourceExpired(apierrors.FromObject(event.Object)) {
		t.Fatalf("the watch got %v, want 410", event)
	}
	list, err := ships.list(internalversion.ListOptions{FieldSelector: boundFor("bergen")})
	expect.NoError(t, err)
	expect.Equal(t, "ships in bergen", namesOf(list), []string{"albatross"})
	events = ships.watch("bergen", list.ResourceVersion)
	ships.create("petrel", "lisbon")
	ships.create("tern", "bergen")
	expectEvent(t, events, watch.Added, "tern")
}

func TestAPagedListGoesOnPastACompaction(t *testing.T) {
	t.Parallel()
	caches, ships := newShips(t)
	ships.create("albatross", "bergen")
	ships.create("tern", "bergen")
	first, err := ships.list(internalversion.ListOptions{Limit: 1})
	expect.NoError(t, err)
	ships.create("petrel", "bergen")

	caches.Compact(t)
	_, err = ships.list(internalversion.ListOptions{Continue: first.Continue})
	if !apierrors.IsResourceExpired(err) {
		t.Fatalf("the second page gave %v, want 410", err)
	}
	// The error has a token for the rest of the list, at the present revision.
	others, err := ships.list(internalversion.ListOptions{Continue: err.(apierrors.APIStatus).Status().Continue})
	expect.NoError(t, err)
	expect.Equal(t, "the other ships", namesOf(others), []string{"petrel", "tern"})
}

// shipClient calls the registry of Ships as a request in the default namespace would.
type shipClient struct {
	t     *testing.T
	ctx   context.Context
	store *genericregistry.Store
}

func newShips(t *testing.T) (*cachertest.Fixture, shipClient) {
	t.Helper()
	caches := cachertest.New(t, Codecs.LegacyCodec(v1alpha1.GroupVersion))
	store, err := newShipStore(caches)
	expect.NoError(t, err)
	// A watch that stays silent ends with this, and fails its test.
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return caches, shipClient{t, request.WithNamespace(ctx, metav1.NamespaceDefault), store}
}

func (c shipClient) create(name, harbor string) *v1alpha1.Ship {
	c.t.Helper()
	ship := &v1alpha1.Ship{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: v1alpha1.ShipSpec{Harbor: harbor}}
	created, err := c.store.Create(c.ctx, ship, nil, &metav1.CreateOptions{})
	expect.NoError(c.t, err)
	return created.(*v1alpha1.Ship)
}

func (c shipClient) update(through rest.Updater, ship *v1alpha1.Ship) (runtime.Object, error) {
	updated, _, err := through.Update(c.ctx, ship.Name, rest.DefaultUpdatedObjectInfo(ship), nil, nil, false, &metav1.UpdateOptions{})
	return updated, err
}

func (c shipClient) mustUpdate(through rest.Updater, ship *v1alpha1.Ship) *v1alpha1.Ship {
	c.t.Helper()
	updated, err := c.update(through, ship)
	expect.NoError(c.t, err)
	return updated.(*v1alpha1.Ship)
}

func (c shipClient) list(options internalversion.ListOptions) (*v1alpha1.ShipList, error) {
	list, err := c.store.List(c.ctx, &options)
	if err != nil {
		return nil, err
	}
	return list.(*v1alpha1.ShipList), nil
}

// cachedIn names the Ships that the cache takes to be bound for a harbor.
func (c shipClient) cachedIn(harbor string) []string {
	c.t.Helper()
	list, err := c.list(internalversion.ListOptions{ResourceVersion: "0", FieldSelector: boundFor(harbor)})
	expect.NoError(c.t, err)
	return namesOf(list)
}

func (c shipClient) watch(harbor, resourceVersion string) <-chan watch.Event {
	c.t.Helper()
	w, err := c.store.Watch(c.ctx, &internalversion.ListOptions{ResourceVersion: resourceVersion, FieldSelector: boundFor(harbor)})
	expect.NoError(c.t, err)
	c.t.Cleanup(w.Stop)
	return w.ResultChan()
}

func boundFor(harbor string) fields.Selector {
	return fields.OneTermEqualSelector(v1alpha1.ShipHarborField, harbor)
}

func namesOf(list *v1alpha1.ShipList) (names []string) {
	for _, ship := range list.Items {
		names = append(names, ship.Name)
	}
	return names
}

// expectEvent asks for no Ship, as a cache's event carries a wrapper with the Ship's metadata.
func expectEvent(t *testing.T, events <-chan watch.Event, kind watch.EventType, name string) {
	t.Helper()
	event := <-events
	if object, ok := event.Object.(metav1.Object); !ok || event.Type != kind || object.GetName() != name {
		t.Fatalf("the watch got %v, want %s for %s", event, kind, name)
	}
}
