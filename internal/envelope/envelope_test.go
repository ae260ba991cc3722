package envelope

import (
	"bytes"
	"errors"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metav1beta1 "k8s.io/apimachinery/pkg/apis/meta/v1beta1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/json"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"

	"github.com/crowsnest/crowsnest/internal/expect"
)

var encodings = []struct {
	read    func([]byte) (Envelope, error)
	encoder runtime.Encoder
}{
	{JSON, json.NewSerializerWithOptions(nil, nil, nil, json.SerializerOptions{})},
	{JSON, json.NewSerializerWithOptions(nil, nil, nil, json.SerializerOptions{StreamingCollectionsEncoding: true})},
	{Protobuf, protobuf.NewSerializer(nil, nil)},
	{Protobuf, protobuf.NewSerializerWithOptions(nil, nil, protobuf.SerializerOptions{StreamingCollectionsEncoding: true})},
}

func encode(t *testing.T, encoder runtime.Encoder, token string, names ...string) []byte {
	list := &metav1.PartialObjectMetadataList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "List"}, ListMeta: metav1.ListMeta{Continue: token}}
	for _, name := range names {
		list.Items = append(list.Items, metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{Name: name}})
	}
	encoded, err := runtime.Encode(encoder, list)
	expect.NoError(t, err)
	return encoded
}

// FuzzItemsFitAnyEnvelope takes items from one list, and compares what they make in another order with the encoder's.
func FuzzItemsFitAnyEnvelope(f *testing.F) {
	for _, text := range []string{"", `"items":[]`, `","items":null}` + "\n", `\`, `\"]}`, "},{", "k8s\x00\x12\x00\x22\x00", strings.Repeat("long", 50)} {
		f.Add(text, text)
	}
	f.Fuzz(func(t *testing.T, token, name string) {
		for _, e := range encodings {
			empty := encode(t, e.encoder, token)
			for n := range len(empty) {
				if _, err := e.read(empty[:n]); !errors.Is(err, ErrIncomplete) {
					t.Fatalf("%q: got %v", empty[:n], err)
				}
			}
			around, err := e.read(empty)
			expect.NoError(t, err)
			items, err := around.Items(encode(t, e.encoder, token, name, "second", name+name))
			expect.NoError(t, err)
			slices.Reverse(items)
			joined := bytes.Join(items, []byte(around.Separator()))
			got := slices.Concat(around.Head(int64(len(joined))), joined, around.Tail())
			expect.Equal(t, "the list", string(got), string(encode(t, e.encoder, token, name+name, "second", name)))
		}
	})
}

// Only a wrong shape ends sharing, so an object that cannot be encoded must not pass for one.
func TestAFailedEncodingIsNoWrongShape(t *testing.T) {
	for _, e := range encodings {
		around, err := e.read(encode(t, e.encoder, "token"))
		expect.NoError(t, err)
		if _, err := around.Items(encode(t, e.encoder, "other", "a")); !errors.Is(err, ErrShape) {
			t.Errorf("another envelope: got %v", err)
		}
		status, err := runtime.Encode(e.encoder, &metav1.Status{Code: 500})
		expect.NoError(t, err)
		whole := encode(t, e.encoder, "token", "a", strings.Repeat("b", 500))
		if _, err := around.Items(append(whole[:len(whole)-400], status...)); !errors.Is(err, ErrIncomplete) {
			t.Errorf("a list that breaks off into a Status: got %v", err)
		}
	}
}

func TestAnEmptyListNeedsAPlaceForItems(t *testing.T) {
	for _, empty := range []string{`{"kind":"List"}`, `{"metadata":{"items":[]}}`, `{"items":[1]}`, `[]`} {
		if _, err := JSON([]byte(empty + "\n")); !errors.Is(err, ErrLayout) {
			t.Errorf("%s: got %v", empty, err)
		}
	}
	if _, err := Protobuf([]byte("{}  ")); !errors.Is(err, ErrLayout) {
		t.Errorf("JSON for protobuf: got %v", err)
	}
	itemsFirst, err := runtime.Encode(protobuf.NewSerializer(nil, nil), &metav1beta1.PartialObjectMetadataList{})
	expect.NoError(t, err)
	if _, err := Protobuf(itemsFirst); !errors.Is(err, ErrLayout) {
		t.Errorf("a list whose items are field 1: got %v", err)
	}
}
