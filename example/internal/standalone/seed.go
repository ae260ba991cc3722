package standalone

import (
	"context"
	"fmt"
	"path"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/crowsnest/crowsnest/example/api/v1alpha1"
)

// Seed creates a few objects through the server, unless that was done before.
//
// The record of it is a key in etcd, beside the objects, so that neither a
// restart nor another replica brings back what the user has deleted. It is
// written last: an interrupted first start is completed by the next.
func Seed(ctx context.Context, server *rest.Config, storage storagebackend.Config) error {
	etcd, err := dialEtcd(storage.Transport)
	if err != nil {
		return err
	}
	defer func() { _ = etcd.Close() }()

	record := path.Join("/", storage.Prefix, "seeded")
	found, err := etcd.Get(ctx, record)
	if err != nil || found.Count > 0 {
		return err
	}
	client, err := dynamic.NewForConfig(server)
	if err != nil {
		return err
	}
	for _, seed := range seeds() {
		content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(seed.object)
		if err != nil {
			return err
		}
		object := &unstructured.Unstructured{Object: content}
		_, err = client.Resource(seed.resource).Namespace(object.GetNamespace()).Create(ctx, object, metav1.CreateOptions{FieldManager: "seed"})
		if err != nil && !apierrors.IsAlreadyExists(err) {
			return fmt.Errorf("creating %s: %w", object.GetName(), err)
		}
	}
	_, err = etcd.Put(ctx, record, "")
	return err
}

type seed struct {
	resource schema.GroupVersionResource
	object   runtime.Object
}

func seeds() []seed {
	harbor := func(name, country string) seed {
		return seed{v1alpha1.Harbors, &v1alpha1.Harbor{
			TypeMeta:   metav1.TypeMeta{APIVersion: v1alpha1.GroupVersion.String(), Kind: "Harbor"},
			ObjectMeta: metav1.ObjectMeta{Name: name},
			Spec:       v1alpha1.HarborSpec{Country: country},
		}}
	}
	ship := func(name, rig, harbor string, crew int32) seed {
		return seed{v1alpha1.Ships, &v1alpha1.Ship{
			TypeMeta:   metav1.TypeMeta{APIVersion: v1alpha1.GroupVersion.String(), Kind: "Ship"},
			ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceDefault, Name: name, Labels: map[string]string{"rig": rig}},
			Spec:       v1alpha1.ShipSpec{Harbor: harbor, Crew: crew},
		}}
	}
	return []seed{
		harbor("bergen", "Norway"),
		harbor("lisbon", "Portugal"),
		ship("albatross", "schooner", "bergen", 12),
		ship("petrel", "sloop", "lisbon", 4),
		ship("tern", "sloop", "", 3),
	}
}

func dialEtcd(t storagebackend.TransportConfig) (*clientv3.Client, error) {
	config := clientv3.Config{Endpoints: t.ServerList, Logger: zap.NewNop()}
	if t.CertFile != "" || t.KeyFile != "" || t.TrustedCAFile != "" {
		var err error
		config.TLS, err = transport.TLSInfo{CertFile: t.CertFile, KeyFile: t.KeyFile, TrustedCAFile: t.TrustedCAFile}.ClientConfig()
		if err != nil {
			return nil, err
		}
	}
	return clientv3.New(config)
}
