package example_test

import (
	"context"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/crowsnest/crowsnest/example/api/v1alpha1"
	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestShipsDock(t *testing.T) {
	for _, flag := range []string{"--watch-cache=true", "--watch-cache=false"} {
		t.Run(flag, func(t *testing.T) {
			s := start(t, parse(t, t.TempDir(), flag))
			harbors := s.client.Resource(v1alpha1.Harbors)
			s.awaitDocked(t, "albatross", metav1.ConditionTrue, "InHarbor")
			s.awaitDocked(t, "tern", metav1.ConditionFalse, "AtSea")

			s.patchShip(t, "tern", `{"status":{"conditions":[{"type":"Insured","status":"True","reason":"Test","lastTransitionTime":"2020-01-01T00:00:00Z"}]}}`, "status")
			s.patchShip(t, "tern", `{"spec":{"harbor":"cork"}}`)
			s.awaitDocked(t, "tern", metav1.ConditionFalse, "NoSuchHarbor")
			cork := &unstructured.Unstructured{}
			cork.SetGroupVersionKind(v1alpha1.GroupVersion.WithKind("Harbor"))
			cork.SetName("cork")
			_, err := harbors.Create(t.Context(), cork, metav1.CreateOptions{})
			expect.NoError(t, err)
			s.awaitDocked(t, "tern", metav1.ConditionTrue, "InHarbor")
			_, err = harbors.Patch(t.Context(), "cork", types.MergePatchType, []byte(`{"spec":{"closed":true}}`), metav1.PatchOptions{})
			expect.NoError(t, err)
			s.awaitDocked(t, "tern", metav1.ConditionFalse, "HarborClosed")
			expect.NoError(t, harbors.Delete(t.Context(), "cork", metav1.DeleteOptions{}))
			if ship := s.awaitDocked(t, "tern", metav1.ConditionFalse, "NoSuchHarbor"); !meta.IsStatusConditionTrue(ship.Status.Conditions, "Insured") {
				t.Errorf("another's condition was lost: %v", ship.Status)
			}
		})
	}
}

func (s *instance) awaitDocked(t *testing.T, name string, status metav1.ConditionStatus, reason string) (ship v1alpha1.Ship) {
	t.Helper()
	err := wait.PollUntilContextCancel(bounded(t), 10*time.Millisecond, true, func(ctx context.Context) (bool, error) {
		object, err := s.ships.Get(ctx, name, metav1.GetOptions{})
		if err == nil {
			err = runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, &ship)
		}
		docked := meta.FindStatusCondition(ship.Status.Conditions, v1alpha1.ShipDocked)
		return docked != nil && docked.Status == status && docked.Reason == reason && ship.Status.ObservedGeneration == ship.Generation, err
	})
	if err != nil {
		t.Fatalf("%s has the status %+v, want Docked=%s for %s: %v", name, ship.Status, status, reason, err)
	}
	return ship
}
