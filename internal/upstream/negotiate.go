package upstream

import (
	"fmt"
	"net/http"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer/json"
	"k8s.io/apiserver/pkg/endpoints/handlers"
	"k8s.io/apiserver/pkg/endpoints/handlers/negotiation"
	"k8s.io/apiserver/pkg/features"
	"k8s.io/apiserver/pkg/registry/rest"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
)

// offers stands in for the server's serializers, which only its handlers know. Negotiation calls none of them.
type offers struct {
	runtime.NegotiatedSerializer
	infos []runtime.SerializerInfo
}

func (o offers) SupportedMediaTypes() []runtime.SerializerInfo { return o.infos }

// pretty marks the outcome of a negotiation that chose to indent.
var pretty = new(json.Serializer)

func offer(mediaTypes ...string) (o offers) {
	for _, mediaType := range mediaTypes {
		info := runtime.SerializerInfo{MediaType: mediaType, StreamSerializer: &runtime.StreamSerializerInfo{}}
		info.MediaTypeType, info.MediaTypeSubType, _ = strings.Cut(mediaType, "/")
		if mediaType == runtime.ContentTypeJSON {
			info.PrettySerializer = pretty
		}
		o.infos = append(o.infos, info)
	}
	return o
}

// UsualMediaTypes are those of a server that has not changed its serializers, in its order.
func UsualMediaTypes() []string {
	all := []string{runtime.ContentTypeJSON, runtime.ContentTypeYAML, runtime.ContentTypeProtobuf}
	if utilfeature.DefaultFeatureGate.Enabled(features.CBORServingAndStorage) {
		all = append(all, runtime.ContentTypeCBOR)
	}
	return all
}

// endpoint allows what any resource's does, except that only the metadata of a custom resource has a protobuf form.
type endpoint struct {
	*handlers.RequestScope
	unstructured bool
}

func (e endpoint) AllowsMediaTypeTransform(mediaType, subType string, to *schema.GroupVersionKind) bool {
	if e.unstructured && to == nil && mediaType+"/"+subType == runtime.ContentTypeProtobuf {
		return false
	}
	return e.RequestScope.AllowsMediaTypeTransform(mediaType, subType, to)
}

// Format is the outcome of a negotiation.
type Format struct {
	// Accept is an Accept header that leaves the server no other choice. It is empty unless the
	// Format is JSON or protobuf. Equal formats have equal ones, so clients cannot invent more.
	Accept string
	Pretty bool
}

// MetadataList is the Accept header for the metadata of a list's items, each as a row of a Table holds it.
const MetadataList = runtime.ContentTypeJSON + ";as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"

// Choice returns a choice that gives the bytes of a compact format, unless it is not certain that req does.
//
// A list is negotiated twice: among the server's media types for its conversion, and, if it is converted,
// among all for its encoding. So it can be in protobuf although the server would refuse to be asked for
// that alone, and then another clause has chosen the conversion.
func (f Format) Choice(req *http.Request, unstructured bool) (_ Choice, certain bool) {
	if own, isProtobuf := strings.CutPrefix(f.Accept, runtime.ContentTypeProtobuf); isProtobuf {
		others := slices.DeleteFunc(UsualMediaTypes(), func(mediaType string) bool { return mediaType == runtime.ContentTypeProtobuf })
		options, _, err := negotiation.NegotiateOutputMediaType(req, offer(others...), endpoint{&handlers.RequestScope{}, unstructured})
		if err == nil && options.Convert != nil {
			return Accepting(f.Accept + "," + runtime.ContentTypeJSON + own), parametersOf(options) == own
		}
	}
	return Accepting(f.Accept), f.Accept != "" && !f.Pretty
}

// MemoryFactor is about the memory that the server needs to answer with some objects, in multiples of their
// decoded size. It builds indented JSON whole and twice, and YAML by way of JSON and two trees.
func MemoryFactor(req *http.Request) int {
	if strings.Contains(req.Header.Get("Accept"), "yaml") {
		return 32
	}
	anyTable := &handlers.RequestScope{TableConvertor: rest.NewDefaultTableConvertor(schema.GroupResource{})}
	if _, info, _ := negotiation.NegotiateOutputMediaType(req, offer(UsualMediaTypes()...), anyTable); info.Serializer != nil {
		return 16
	}
	return 4
}

// Negotiate returns the format that a server with these media types chooses. With only the one
// that it did choose, that is certain: an earlier clause for that type would have suited the server too.
func Negotiate(req *http.Request, unstructured bool, mediaTypes ...string) Format {
	// Whether a Table is chosen depends on the registry, and the parameter sv on the handler's scope.
	if accept := req.Header.Get("Accept"); strings.Contains(accept, "Table") || strings.Contains(accept, "sv") {
		return Format{}
	}
	options, info, err := negotiation.NegotiateOutputMediaType(req, offer(mediaTypes...), endpoint{&handlers.RequestScope{}, unstructured})
	if err != nil || info.MediaType != runtime.ContentTypeJSON && info.MediaType != runtime.ContentTypeProtobuf {
		return Format{}
	}
	return Format{Accept: info.MediaType + parametersOf(options), Pretty: info.Serializer != nil}
}

func parametersOf(options negotiation.MediaTypeOptions) (text string) {
	if to := options.Convert; to != nil {
		text = fmt.Sprintf(";as=%s;g=%s;v=%s", to.Kind, to.Group, to.Version)
	}
	for _, field := range options.Drop {
		text += ";drop=" + field
	}
	return text
}
