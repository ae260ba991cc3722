package docking_test

import (
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crowsnest/crowsnest/example/api/v1alpha1"
	"github.com/crowsnest/crowsnest/internal/expect"
)

var ships, harbors = v1alpha1.Ships.GroupResource(), v1alpha1.Harbors.GroupResource()

// Two caches move independently, so a Ship can be seen before the Harbor that was created ahead of it.
func TestAShipDocksOnceItsHarborIsSeen(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	s.runController()
	release := s.caches.Lag(t, harbors)
	s.createHarbor("bergen")
	s.createShip("tern", "bergen")
	s.awaitDocked("tern", "NoSuchHarbor")

	release()
	s.awaitDocked("tern", "InHarbor")
}

func TestAStaleShipIsNotWrittenBack(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	s.createShip("tern", "bergen")
	s.runController()
	s.awaitDocked("tern", "NoSuchHarbor")

	release := s.caches.Lag(t, ships)
	s.patch(s.ships, "tern", `{"spec":{"harbor":""}}`)
	s.createHarbor("bergen")
	// The controller still takes the Ship to be bound for bergen, and tries to dock it there.
	if !s.eventually(func() bool { return s.conflicts.Load() > 0 }) {
		t.Fatalf("no write was refused, and the Ship has the condition %+v", s.docked("tern"))
	}
	expect.Equal(t, "the reason while the cache lags", s.docked("tern").Reason, "NoSuchHarbor")

	release()
	s.awaitDocked("tern", "AtSea")
}

func TestChangesThatARebuildHidAreFound(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	s.createHarbor("bergen")
	s.createHarbor("lisbon")
	s.createShip("albatross", "bergen")
	s.createShip("petrel", "lisbon")
	s.runController()
	s.awaitDocked("albatross", "InHarbor")
	s.awaitDocked("petrel", "InHarbor")

	// No event is ever sent for what is written between Lag and Rebuild.
	release := s.caches.Lag(t)
	s.patch(s.harbors, "bergen", `{"spec":{"closed":true}}`)
	expect.NoError(t, s.harbors.Delete(t.Context(), "lisbon", metav1.DeleteOptions{}))
	s.createShip("tern", "")
	s.caches.Rebuild(t)
	release()

	s.awaitDocked("albatross", "HarborClosed")
	s.awaitDocked("petrel", "NoSuchHarbor")
	s.awaitDocked("tern", "AtSea")
}

func TestTheControllerStartsAndGoesOnAcrossCompactions(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	s.createHarbor("bergen")
	s.createShip("tern", "bergen")
	s.caches.Compact(t)
	s.runController()
	s.awaitDocked("tern", "InHarbor")

	s.caches.Compact(t)
	s.patch(s.harbors, "bergen", `{"spec":{"closed":true}}`)
	s.awaitDocked("tern", "HarborClosed")
}
