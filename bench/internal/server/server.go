// Package server puts one dataset behind the generic registry and the HTTP handlers of
// k8s.io/apiserver. Contenders differ only in the storage decorator.
package server

import (
	"context"
	"net/http"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/managedfields"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/apiserver/pkg/admission"
	"k8s.io/apiserver/pkg/audit"
	"k8s.io/apiserver/pkg/endpoints/handlers"
	"k8s.io/apiserver/pkg/endpoints/metrics"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/registry/generic"
	genericregistry "k8s.io/apiserver/pkg/registry/generic/registry"
	"k8s.io/apiserver/pkg/registry/rest"
	"k8s.io/apiserver/pkg/storage/storagebackend"

	"github.com/crowsnest/crowsnest/bench/internal/dataset"
)

// Config says what to serve, and through which storage.
type Config struct {
	Etcd    string
	Dataset dataset.Dataset
	// Wrap receives options that select the stock cacher, and returns those to use.
	Wrap func(generic.RESTOptions) generic.RESTOptionsGetter
}

// A Server handles get, list, watch and update requests for one resource.
type Server struct {
	Store *genericregistry.Store
	// Getter is what Config.Wrap returned.
	Getter generic.RESTOptionsGetter
	// Codec decodes stored values and responses.
	Codec runtime.Codec

	requests          request.RequestInfoFactory
	get, list, update http.Handler
}

// New creates the store, which starts to fill its cache. Store.Destroy stops it.
func New(config Config) (*Server, error) {
	// Unregistered metrics cost nothing, and real servers pay for them on every event.
	metrics.Register()

	kind := config.Dataset.Kind
	resource, singular := meta.UnsafeGuessKindToResource(kind)
	types, err := typesOf(config.Dataset)
	if err != nil {
		return nil, err
	}
	backend := storagebackend.NewDefaultConfig(config.Dataset.EtcdPrefix(), types.storage)
	backend.Transport.ServerList = []string{config.Etcd}
	getter := config.Wrap(generic.RESTOptions{
		StorageConfig:  backend.ForResource(resource.GroupResource()),
		Decorator:      genericregistry.StorageWithCacher(),
		ResourcePrefix: config.Dataset.ResourcePrefix(),
	})
	store := &genericregistry.Store{
		NewFunc:                   types.new,
		NewListFunc:               types.newList,
		DefaultQualifiedResource:  resource.GroupResource(),
		SingularQualifiedResource: singular.GroupResource(),
		UpdateStrategy:            strategy{types.typer},
		DeleteStrategy:            strategy{types.typer},
		TableConvertor:            rest.NewDefaultTableConvertor(resource.GroupResource()),
	}
	fieldManager, err := managedfields.NewDefaultCRDFieldManager(managedfields.NewDeducedTypeConverter(),
		types.convertor, runtime.NewScheme(), types.creator, kind, kind.GroupVersion(), "", nil)
	if err != nil {
		return nil, err
	}
	if err := store.CompleteWithOptions(&generic.StoreOptions{RESTOptions: getter, AttrFunc: types.attrs}); err != nil {
		return nil, err
	}
	scope := &handlers.RequestScope{
		Namer:            handlers.ContextBasedNaming{Namer: meta.NewAccessor()},
		Serializer:       types.wire,
		ParameterCodec:   metav1.ParameterCodec,
		Creater:          types.creator,
		Convertor:        types.convertor,
		UnsafeConvertor:  types.convertor,
		Typer:            types.typer,
		TableConvertor:   store,
		FieldManager:     fieldManager,
		Resource:         resource,
		Kind:             kind,
		MetaGroupVersion: metav1.SchemeGroupVersion,
		HubGroupVersion:  kind.GroupVersion(),
	}
	return &Server{
		Store:    store,
		Getter:   getter,
		Codec:    types.storage,
		requests: request.RequestInfoFactory{APIPrefixes: sets.NewString("api", "apis"), GrouplessAPIPrefixes: sets.NewString("api")},
		get:      handlers.GetResource(store, scope),
		list:     handlers.ListResource(store, store, scope, false, 30*time.Minute),
		update:   handlers.UpdateResource(store, scope, admission.NewChainHandler()),
	}, nil
}

func (s *Server) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	info, err := s.requests.NewRequestInfo(req)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	ctx := request.WithReceivedTimestamp(request.WithRequestInfo(req.Context(), info), time.Now())
	req = req.WithContext(audit.WithAuditContext(ctx))
	switch info.Verb {
	case "get":
		s.get.ServeHTTP(w, req)
	case "list", "watch":
		s.list.ServeHTTP(w, req)
	case "update":
		s.update.ServeHTTP(w, req)
	default:
		http.Error(w, "unsupported verb "+info.Verb, http.StatusMethodNotAllowed)
	}
}

// strategy accepts every update.
type strategy struct{ runtime.ObjectTyper }

func (strategy) NamespaceScoped() bool                                                 { return true }
func (strategy) AllowCreateOnUpdate(context.Context) bool                              { return false }
func (strategy) AllowUnconditionalUpdate(context.Context) bool                         { return true }
func (strategy) Canonicalize(runtime.Object)                                           {}
func (strategy) PrepareForUpdate(_ context.Context, _, _ runtime.Object)               {}
func (strategy) WarningsOnUpdate(_ context.Context, _, _ runtime.Object) []string      { return nil }
func (strategy) ValidateUpdate(_ context.Context, _, _ runtime.Object) field.ErrorList { return nil }
