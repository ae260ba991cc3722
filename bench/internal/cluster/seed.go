package cluster

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/rest"

	"github.com/crowsnest/crowsnest/bench/internal/dataset"
)

// create leaves alone what an earlier run has made.
func create(ctx context.Context, client rest.Interface, path string, obj runtime.Object) error {
	if err := client.Post().AbsPath(path).Body(obj).Do(ctx).Error(); err != nil && !apierrors.IsAlreadyExists(err) {
		return fmt.Errorf("POST %s: %w", path, err)
	}
	return nil
}

func named(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Name: name} }

// Seed makes all that the cluster has beside its Pods.
func (c *Cluster) Seed(ctx context.Context) error {
	// The server makes its own Service once it is ready, or ten seconds later if that fails.
	if _, err := c.server.Await(ctx, "/api/v1/namespaces/default/services/kubernetes"); err != nil {
		return err
	}
	namespaces := sets.New(namespace, corev1.NamespaceNodeLease)
	for pod := range c.pods {
		namespaces.Insert(c.namespaceOf(pod))
	}
	for name := range namespaces {
		if err := create(ctx, c.admin, "/api/v1/namespaces", &corev1.Namespace{ObjectMeta: named(name)}); err != nil {
			return err
		}
	}
	return errors.Join(c.letReadConfigMaps(ctx), each(ctx, configMaps, c.seedConfigMap), each(ctx, services, c.seedService), each(ctx, len(c.kubelets), c.seedNode))
}

// letReadConfigMaps stands in for the Pods that would name them.
func (c *Cluster) letReadConfigMaps(ctx context.Context) error {
	const path, role = "/apis/rbac.authorization.k8s.io/v1/namespaces/" + namespace, "reader"
	return errors.Join(
		create(ctx, c.admin, path+"/roles", &rbacv1.Role{
			ObjectMeta: named(role),
			Rules:      []rbacv1.PolicyRule{{APIGroups: []string{""}, Resources: []string{"configmaps"}, Verbs: []string{"get", "list", "watch"}}},
		}),
		create(ctx, c.admin, path+"/rolebindings", &rbacv1.RoleBinding{
			ObjectMeta: named(role), RoleRef: rbacv1.RoleRef{Kind: "Role", Name: role},
			Subjects: []rbacv1.Subject{{Kind: rbacv1.GroupKind, Name: "system:nodes"}},
		}))
}

func (c *Cluster) seedConfigMap(ctx context.Context, i int) error {
	settings := strings.Repeat(fmt.Sprintf("shard-%d: enabled\n", i), 50)
	return create(ctx, c.admin, inNamespace+"/configmaps", &corev1.ConfigMap{ObjectMeta: named(configMapName(i)), Data: map[string]string{"settings.yaml": settings}})
}

func (c *Cluster) seedService(ctx context.Context, i int) error {
	service := &corev1.Service{ObjectMeta: named(serviceName(i)), Spec: corev1.ServiceSpec{Ports: []corev1.ServicePort{{Port: 80}}}}
	return errors.Join(create(ctx, c.admin, inNamespace+"/services", service), create(ctx, c.admin, ownSlicesPath, newSlice(i)))
}

// newSlice returns a Service's slice, which is different each time.
func newSlice(service int) *discoveryv1.EndpointSlice {
	slice := &discoveryv1.EndpointSlice{ObjectMeta: named(serviceName(service)), AddressType: discoveryv1.AddressTypeIPv4, Ports: []discoveryv1.EndpointPort{{Port: new(int32(80))}}}
	slice.Labels = map[string]string{discoveryv1.LabelServiceName: slice.Name}
	slice.Annotations = map[string]string{corev1.EndpointsLastChangeTriggerTime: time.Now().Format(time.RFC3339Nano)}
	for i := range 10 {
		slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{
			Addresses: []string{fmt.Sprintf("10.244.%d.%d", service%services, 1+i)}, NodeName: new(dataset.NodeName(i)), Conditions: discoveryv1.EndpointConditions{Ready: new(true)},
			TargetRef: &corev1.ObjectReference{Kind: "Pod", Namespace: namespace, Name: fmt.Sprintf("%s-%d", slice.Name, i)},
		})
	}
	return slice
}

func (c *Cluster) seedNode(ctx context.Context, node int) error {
	err := create(ctx, c.kubelets[node], nodesPath, dataset.NewNode(node))
	return errors.Join(err, create(ctx, c.kubelets[node], leasesPath, &coordinationv1.Lease{
		ObjectMeta: named(dataset.NodeName(node)),
		Spec:       coordinationv1.LeaseSpec{HolderIdentity: new(dataset.NodeName(node)), LeaseDurationSeconds: new(int32(40))},
	}))
}
