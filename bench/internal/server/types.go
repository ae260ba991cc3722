package server

import (
	corev1 "k8s.io/api/core/v1"
	apiextensionsv1 "k8s.io/apiextensions-api/pkg/apis/apiextensions/v1"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/conversion"
	"k8s.io/apiextensions-apiserver/pkg/crdserverscheme"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured/unstructuredscheme"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/runtime/serializer/json"
	"k8s.io/apimachinery/pkg/runtime/serializer/versioning"
	"k8s.io/apiserver/pkg/storage"
	clientgoscheme "k8s.io/client-go/kubernetes/scheme"

	"github.com/crowsnest/crowsnest/bench/internal/dataset"
)

// types is what differs between a built-in resource and a custom one.
type types struct {
	new, newList func() runtime.Object
	attrs        storage.AttrFunc
	storage      runtime.Codec
	wire         runtime.NegotiatedSerializer
	typer        runtime.ObjectTyper
	creator      runtime.ObjectCreater
	convertor    runtime.ObjectConvertor
}

func typesOf(d dataset.Dataset) (types, error) {
	if d.Shape == dataset.Unstructured {
		return customTypes(d.Kind)
	}
	return builtinTypes(d.Kind), nil
}

func builtinTypes(kind schema.GroupVersionKind) types {
	scheme := clientgoscheme.Scheme
	codecs := serializer.NewCodecFactory(scheme,
		serializer.WithStreamingCollectionEncodingToJSON(), serializer.WithStreamingCollectionEncodingToProtobuf())
	protobuf, _ := runtime.SerializerInfoForMediaType(codecs.SupportedMediaTypes(), runtime.ContentTypeProtobuf)
	maker := func(name string) func() runtime.Object {
		return func() runtime.Object {
			object, _ := scheme.New(kind.GroupVersion().WithKind(name))
			return object
		}
	}
	return types{
		new:       maker(kind.Kind),
		newList:   maker(kind.Kind + "List"),
		attrs:     builtinAttrs,
		storage:   codecs.CodecForVersions(protobuf.Serializer, codecs.UniversalDeserializer(), kind.GroupVersion(), kind.GroupVersion()),
		wire:      codecs,
		typer:     scheme,
		creator:   scheme,
		convertor: scheme,
	}
}

func builtinAttrs(object runtime.Object) (labels.Set, fields.Set, error) {
	labelSet, fieldSet, err := storage.DefaultNamespaceScopedAttr(object)
	if pod, ok := object.(*corev1.Pod); ok && err == nil {
		fieldSet["spec.nodeName"], fieldSet["status.phase"] = pod.Spec.NodeName, string(pod.Status.Phase)
	}
	return labelSet, fieldSet, err
}

// customTypes uses the converter of apiextensions for a definition with one version and no schema.
func customTypes(kind schema.GroupVersionKind) (types, error) {
	factory, err := conversion.NewCRConverterFactory(nil, nil)
	if err != nil {
		return types{}, err
	}
	copying, _, err := factory.NewConverter(&apiextensionsv1.CustomResourceDefinition{Spec: apiextensionsv1.CustomResourceDefinitionSpec{
		Group:      kind.Group,
		Versions:   []apiextensionsv1.CustomResourceDefinitionVersion{{Name: kind.Version}},
		Conversion: &apiextensionsv1.CustomResourceConversion{Strategy: apiextensionsv1.NoneConverter},
	}})
	if err != nil {
		return types{}, err
	}
	wire := customSerializer{scheme: runtime.NewScheme(), convertor: copying}
	wire.scheme.AddUnversionedTypes(metav1.Unversioned, &metav1.Status{}, &metav1.WatchEvent{})
	creator, typer := unstructuredscheme.NewUnstructuredCreator(), crdserverscheme.NewUnstructuredObjectTyper()
	plain := json.NewSerializerWithOptions(json.DefaultMetaFactory, creator, typer, json.SerializerOptions{StreamingCollectionsEncoding: true})
	wire.formats = []runtime.SerializerInfo{{
		MediaType: runtime.ContentTypeJSON, MediaTypeType: "application", MediaTypeSubType: "json", EncodesAsText: true,
		Serializer:       plain,
		StrictSerializer: json.NewSerializerWithOptions(json.DefaultMetaFactory, creator, typer, json.SerializerOptions{Strict: true}),
		StreamSerializer: &runtime.StreamSerializerInfo{EncodesAsText: true, Serializer: plain, Framer: json.Framer},
	}}
	stored := unstructured.UnstructuredJSONScheme
	return types{
		new: func() runtime.Object {
			object := &unstructured.Unstructured{}
			object.SetGroupVersionKind(kind)
			return object
		},
		newList: func() runtime.Object {
			list := &unstructured.UnstructuredList{}
			list.SetGroupVersionKind(kind.GroupVersion().WithKind(kind.Kind + "List"))
			return list
		},
		attrs:     storage.DefaultNamespaceScopedAttr,
		storage:   versioning.NewCodec(stored, stored, copying, creator, typer, nil, kind.GroupVersion(), kind.GroupVersion(), "bench"),
		wire:      wire,
		typer:     typer,
		creator:   creator,
		convertor: copying,
	}, nil
}

type customSerializer struct {
	formats   []runtime.SerializerInfo
	scheme    *runtime.Scheme
	convertor runtime.ObjectConvertor
}

func (s customSerializer) SupportedMediaTypes() []runtime.SerializerInfo { return s.formats }

func (s customSerializer) EncoderForVersion(encoder runtime.Encoder, version runtime.GroupVersioner) runtime.Encoder {
	return versioning.NewCodec(encoder, nil, s.convertor, s.scheme, s.scheme, nil, version, nil, "bench")
}

func (s customSerializer) DecoderToVersion(decoder runtime.Decoder, version runtime.GroupVersioner) runtime.Decoder {
	return versioning.NewCodec(nil, decoder, runtime.UnsafeObjectConvertor(s.scheme), s.scheme, s.scheme, nil, nil, version, "bench")
}
