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
	"k8s.io/apimachinery/pkg/runtime/serializer/cbor"
	"k8s.io/apimachinery/pkg/runtime/serializer/json"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"

	"github.com/crowsnest/crowsnest/internal/expect"
)

type encoding struct {
	mediaType string
	encoder   runtime.Encoder
	list      func(metav1.ListMeta, []metav1.PartialObjectMetadata) runtime.Object
}

var kind = metav1.TypeMeta{APIVersion: "v1", Kind: "List"}

func usual(meta metav1.ListMeta, items []metav1.PartialObjectMetadata) runtime.Object {
	return &metav1.PartialObjectMetadataList{TypeMeta: kind, ListMeta: meta, Items: items}
}

func itemsFirst(meta metav1.ListMeta, items []metav1.PartialObjectMetadata) runtime.Object {
	return &metav1beta1.PartialObjectMetadataList{TypeMeta: kind, ListMeta: meta, Items: items}
}

// table ends with a name, as its rows are its last member.
func table(meta metav1.ListMeta, items []metav1.PartialObjectMetadata) runtime.Object {
	t := &metav1.Table{TypeMeta: kind, ListMeta: meta, ColumnDefinitions: []metav1.TableColumnDefinition{{Description: meta.Continue}}}
	for _, item := range items {
		t.Rows = append(t.Rows, metav1.TableRow{Cells: []any{item.Name}, Object: runtime.RawExtension{Object: &item}})
	}
	return t
}

func inJSON(options json.SerializerOptions) runtime.Encoder {
	return json.NewSerializerWithOptions(nil, nil, nil, options)
}

var encodings = []encoding{
	{runtime.ContentTypeJSON, inJSON(json.SerializerOptions{}), usual},
	{runtime.ContentTypeJSON, inJSON(json.SerializerOptions{StreamingCollectionsEncoding: true}), usual},
	{runtime.ContentTypeJSON, inJSON(json.SerializerOptions{Pretty: true}), usual},
	{runtime.ContentTypeJSON, inJSON(json.SerializerOptions{}), table},
	{runtime.ContentTypeJSON, inJSON(json.SerializerOptions{Pretty: true}), table},
	{runtime.ContentTypeYAML, inJSON(json.SerializerOptions{Yaml: true}), usual},
	{runtime.ContentTypeYAML, inJSON(json.SerializerOptions{Yaml: true}), table},
	{runtime.ContentTypeProtobuf, protobuf.NewSerializer(nil, nil), usual},
	{runtime.ContentTypeProtobuf, protobuf.NewSerializer(nil, nil), itemsFirst},
	{runtime.ContentTypeProtobuf, protobuf.NewSerializerWithOptions(nil, nil, protobuf.SerializerOptions{StreamingCollectionsEncoding: true}), usual},
	{runtime.ContentTypeCBOR, cbor.NewSerializer(nil, nil), usual},
}

// encode returns nil for text that the encoding cannot express.
func (e encoding) encode(token string, names ...string) []byte {
	var items []metav1.PartialObjectMetadata
	for _, name := range names {
		items = append(items, metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{Name: name}})
	}
	encoded, _ := runtime.Encode(e.encoder, e.list(metav1.ListMeta{Continue: token}, items))
	return encoded
}

// FuzzBatchesFitAnyEnvelope compares what the items of several lists make together with the encoder's.
func FuzzBatchesFitAnyEnvelope(f *testing.F) {
	for _, text := range []string{
		"", `"items":[]`, `","items":null}` + "\n", `\`, `\"]}`, "},{", "k8s\x00\x12\x00\x22\x00", strings.Repeat("long ", 50),
		"a\nitems: []\n", "a\n- b\n\n\n", "a\nb\u2028", "\x45items\x80",
	} {
		f.Add(text, text)
		f.Add("", text)
	}
	f.Fuzz(func(t *testing.T, token, name string) {
		batches := [][]string{{"first", name}, {}, {name + name}, slices.Repeat([]string{"many"}, 300), {name}}
		for _, e := range encodings {
			want := e.encode(token, slices.Concat(batches...)...)
			// A list's own metadata has no line break of Unicode's.
			if want == nil || e.mediaType == runtime.ContentTypeYAML && strings.ContainsAny(token, "\u0085\u2028\u2029") {
				continue
			}
			around, err := Read(e.mediaType, e.encode(token))
			expect.NoError(t, err)
			var items [][]byte
			for _, names := range batches {
				some, err := around.Items(e.encode(token, names...))
				expect.NoError(t, err)
				items = append(items, some...)
			}
			joined := bytes.Join(items, []byte(around.Traits().Separator))
			expect.Equal(t, "the list", string(slices.Concat(around.Head(len(items), int64(len(joined))), joined, around.Tail())), string(want))
		}
	})
}

// Only a wrong shape ends sharing, so an object that cannot be encoded must not pass for one.
func TestAFailedEncodingIsNoWrongShape(t *testing.T) {
	for _, e := range encodings {
		around, err := Read(e.mediaType, e.encode("token"))
		expect.NoError(t, err)
		if _, err := around.Items(e.encode("another", "a")); !errors.Is(err, ErrShape) {
			t.Errorf("another envelope in %s: got %v", e.mediaType, err)
		}
		if e.mediaType == runtime.ContentTypeYAML {
			continue // It is written all at once, or not at all.
		}
		status, err := runtime.Encode(e.encoder, &metav1.Status{Code: 500})
		expect.NoError(t, err)
		whole := e.encode("token", "a", strings.Repeat("b", 500))
		if _, err := around.Items(append(whole[:len(whole)-400], status...)); !errors.Is(err, ErrIncomplete) {
			t.Errorf("a list in %s that breaks off into a Status: got %v", e.mediaType, err)
		}
	}
}

func TestAnEmptyListNeedsAPlaceForItems(t *testing.T) {
	for mediaType, lists := range map[string][]string{
		runtime.ContentTypeJSON:     {`{"kind":"List"}`, `{"metadata":{"items":[]}}`, `{"items":[1]}`, `[]`},
		runtime.ContentTypeYAML:     {"kind: List\n", "metadata:\n  items: []\n", "items:\n- 1\n"},
		runtime.ContentTypeProtobuf: {"{}  "},
		runtime.ContentTypeCBOR:     {"", "\xa0", "\xa1\x45items\x81\x01", "\xa1\x45items\x01"},
		"text/html":                 {"<ul></ul>"},
	} {
		for _, empty := range lists {
			if _, err := Read(mediaType, []byte(empty)); !errors.Is(err, ErrLayout) {
				t.Errorf("%q: got %v", empty, err)
			}
		}
	}
}
