package v1alpha1

import (
	generated "k8s.io/apiextensions-apiserver/pkg/generated/openapi"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/kube-openapi/pkg/common"
	"k8s.io/kube-openapi/pkg/validation/spec"
)

const modelPrefix = "com.example.fleet.v1alpha1."

// OpenAPIModelName names the type's OpenAPI definition.
func (Ship) OpenAPIModelName() string { return modelPrefix + "Ship" }

// OpenAPIModelName names the type's OpenAPI definition.
func (ShipList) OpenAPIModelName() string { return modelPrefix + "ShipList" }

// OpenAPIModelName names the type's OpenAPI definition.
func (Harbor) OpenAPIModelName() string { return modelPrefix + "Harbor" }

// OpenAPIModelName names the type's OpenAPI definition.
func (HarborList) OpenAPIModelName() string { return modelPrefix + "HarborList" }

type properties = map[string]spec.Schema

// OpenAPIDefinitions describes this API for kubectl and for server-side apply.
func OpenAPIDefinitions(ref common.ReferenceCallback) map[string]common.OpenAPIDefinition {
	// apimachinery ships no definitions of ObjectMeta, Status and the like, so
	// they are borrowed. The server publishes only those that it refers to.
	definitions := generated.GetOpenAPIDefinitions(ref)

	refTo := func(model string) *spec.Schema {
		return &spec.Schema{SchemaProps: spec.SchemaProps{Ref: ref(model)}}
	}
	kind := func(description, metadata string, fields properties, uses ...string) common.OpenAPIDefinition {
		docs := metav1.TypeMeta{}.SwaggerDoc()
		fields["apiVersion"] = describe(spec.StringProperty(), docs["apiVersion"])
		fields["kind"] = describe(spec.StringProperty(), docs["kind"])
		fields["metadata"] = describe(refTo(metadata), "Standard metadata.")
		return common.OpenAPIDefinition{Schema: object(description, fields), Dependencies: append(uses, metadata)}
	}
	list := func(description, item string) common.OpenAPIDefinition {
		items := describe(spec.ArrayProperty(refTo(item)), "The objects.")
		return kind(description, metav1.ListMeta{}.OpenAPIModelName(), properties{"items": items}, item)
	}
	objectMeta, condition := metav1.ObjectMeta{}.OpenAPIModelName(), metav1.Condition{}.OpenAPIModelName()

	// Keyed by type, so that several controllers can each own their condition.
	conditions := describe(spec.ArrayProperty(refTo(condition)), "The ship's conditions, such as Docked.")
	conditions.Extensions = spec.Extensions{
		"x-kubernetes-list-type":       "map",
		"x-kubernetes-list-map-keys":   []any{"type"},
		"x-kubernetes-patch-strategy":  "merge",
		"x-kubernetes-patch-merge-key": "type",
	}

	ship, harbor := Ship{}.OpenAPIModelName(), Harbor{}.OpenAPIModelName()
	definitions[ship] = kind("A Ship is at sea or bound for a Harbor.", objectMeta, properties{
		"spec": object("What the ship's owner asks for.", properties{
			"harbor": describe(spec.StringProperty(), "The Harbor to dock in; empty for a ship at sea. Usable in field selectors."),
			"crew":   describe(spec.Int32Property(), "The number of people on board."),
		}),
		"status": object("What was last observed of the ship.", properties{
			"observedGeneration": describe(spec.Int64Property(), "The generation of the spec that this status describes."),
			"conditions":         conditions,
		}),
	}, condition)
	definitions[harbor] = kind("A Harbor is a place where Ships dock.", objectMeta, properties{
		"spec": object("The harbor's description.", properties{
			"country": describe(spec.StringProperty(), "Where the harbor lies."),
			"closed":  describe(spec.BooleanProperty(), "True while no ship may dock."),
		}),
	})
	definitions[ShipList{}.OpenAPIModelName()] = list("A list of Ships.", ship)
	definitions[HarborList{}.OpenAPIModelName()] = list("A list of Harbors.", harbor)
	return definitions
}

func describe(schema *spec.Schema, description string) spec.Schema {
	return *schema.WithDescription(description)
}

func object(description string, fields properties) spec.Schema {
	return spec.Schema{SchemaProps: spec.SchemaProps{Type: []string{"object"}, Description: description, Properties: fields}}
}
