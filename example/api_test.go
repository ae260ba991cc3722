package example_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestAPI(t *testing.T) {
	s := start(t, newOptions(t.TempDir()))

	t.Run("table", func(t *testing.T) {
		_, body := get(t, s.ClientConfig(), shipsPath+"?limit=1", "application/json;as=Table;g=meta.k8s.io;v=v1")
		var table metav1.Table
		expect.NoError(t, json.Unmarshal([]byte(body), &table))
		var columns []string
		for _, column := range table.ColumnDefinitions {
			columns = append(columns, column.Name)
		}
		if !slices.Equal(columns, []string{"Name", "Harbor", "Crew", "Docked", "Age"}) ||
			len(table.Rows) != 1 || !reflect.DeepEqual(table.Rows[0].Cells[:3], []any{"albatross", "bergen", 12.0}) ||
			table.Continue == "" || table.ResourceVersion == "" {
			t.Errorf("got %s", body)
		}
	})

	t.Run("a client that prefers protobuf gets JSON", func(t *testing.T) {
		code, body := get(t, s.ClientConfig(), shipsPath, "application/vnd.kubernetes.protobuf,application/json")
		if code != http.StatusOK || !json.Valid([]byte(body)) {
			t.Errorf("got %d %q", code, body)
		}
	})

	t.Run("OpenAPI shows the served version only", func(t *testing.T) {
		for _, path := range []string{"/openapi/v2", "/openapi/v3/apis/fleet.example.com/v1alpha1"} {
			code, body := get(t, s.ClientConfig(), path, "application/json")
			if code != http.StatusOK || !strings.Contains(body, "com.example.fleet.v1alpha1.Ship") || strings.Contains(body, "__internal") {
				t.Errorf("%s: got %d %.300s", path, code, body)
			}
		}
	})

	t.Run("bad input is refused by name", func(t *testing.T) {
		_, err := s.ships.Create(t.Context(), newShip("lost", "No Such Place"), metav1.CreateOptions{})
		if !apierrors.IsInvalid(err) || !strings.Contains(err.Error(), "spec.harbor") {
			t.Errorf("a malformed harbor: got %v", err)
		}
		_, err = s.ships.Patch(t.Context(), "tern", types.MergePatchType, []byte(`{"spec":{"crew":-1}}`), metav1.PatchOptions{})
		if !apierrors.IsInvalid(err) || !strings.Contains(err.Error(), "spec.crew") {
			t.Errorf("a negative crew: got %v", err)
		}
		_, err = s.ships.List(t.Context(), metav1.ListOptions{FieldSelector: "spec.crew=3"})
		if !apierrors.IsBadRequest(err) || !strings.Contains(err.Error(), "spec.crew") {
			t.Errorf("a field that is not selectable: got %v", err)
		}
	})

	t.Run("spec and status are written apart", func(t *testing.T) {
		s.createShip(t, "gannet", "bergen")
		ship := s.patchShip(t, "gannet", `{"spec":{"crew":5},"status":{"observedGeneration":77}}`)
		if observed := integer(ship, "status", "observedGeneration"); ship.GetGeneration() != 2 || observed == 77 {
			t.Errorf("after writing the ship: %v", ship)
		}
		ship = s.patchShip(t, "gannet", `{"spec":{"crew":6},"status":{"observedGeneration":77}}`, "status")
		if ship.GetGeneration() != 2 || integer(ship, "spec", "crew") != 5 || integer(ship, "status", "observedGeneration") != 77 {
			t.Errorf("after writing the status: %v", ship)
		}
		_, err := s.ships.ApplyStatus(t.Context(), "ghost", newShip("ghost", ""), metav1.ApplyOptions{FieldManager: "test"})
		if !apierrors.IsNotFound(err) {
			t.Errorf("applying the status of a missing ship: got %v, want not found", err)
		}
	})

	t.Run("appliers each own their condition", func(t *testing.T) {
		var ship *unstructured.Unstructured
		for _, owner := range []string{"Inspected", "Insured"} {
			patch := fmt.Sprintf(`{"apiVersion":"fleet.example.com/v1alpha1","kind":"Ship","status":{"conditions":[
				{"type":%q,"status":"True","reason":"Test","message":"","lastTransitionTime":"2020-01-01T00:00:00Z"}]}}`, owner)
			var err error
			ship, err = s.ships.Patch(t.Context(), "tern", types.ApplyPatchType, []byte(patch), metav1.PatchOptions{FieldManager: owner}, "status")
			expect.NoError(t, err)
		}
		if status := fmt.Sprint(ship.Object["status"]); !strings.Contains(status, "Inspected") || !strings.Contains(status, "Insured") {
			t.Errorf("got %s, want both conditions", status)
		}
	})
}

func integer(obj *unstructured.Unstructured, path ...string) int64 {
	value, _, _ := unstructured.NestedInt64(obj.Object, path...)
	return value
}
