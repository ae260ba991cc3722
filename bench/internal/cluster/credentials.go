package cluster

import (
	"context"
	"errors"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/crowsnest/crowsnest/bench/internal/dataset"
)

// A Request is made n times, with the numbers from 0.
type Request func(ctx context.Context, i int) error

// TokenRequest returns a get with a token that is bound to a Pod. Each call has a token of its own, since the server
// remembers one for ten seconds, and would not look for its Pod and Node again.
func (c *Cluster) TokenRequest(ctx context.Context, n int) (Request, error) {
	tokens := make([]string, n)
	err := each(ctx, n, func(ctx context.Context, i int) error {
		pod := &corev1.Pod{}
		if err := c.admin.Get().AbsPath(c.pods[i%min(len(c.pods), 100)]).Do(ctx).Into(pod); err != nil {
			return err
		}
		accounts := "/api/v1/namespaces/" + pod.Namespace + "/serviceaccounts"
		if err := create(ctx, c.admin, accounts, &corev1.ServiceAccount{ObjectMeta: named(pod.Spec.ServiceAccountName)}); err != nil {
			return err
		}
		request := &authenticationv1.TokenRequest{}
		request.Spec.BoundObjectRef = &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: pod.Name}
		err := c.admin.Post().AbsPath(accounts, pod.Spec.ServiceAccountName, "token").Body(request).Do(ctx).Into(request)
		tokens[i] = request.Status.Token
		return err
	})
	return func(ctx context.Context, i int) error {
		return c.admin.Get().AbsPath(inNamespace, "configmaps", configMapName(i)).SetHeader("Authorization", "Bearer "+tokens[i]).Do(ctx).Error()
	}, err
}

// SecretRequest returns a kubelet's get of a Secret, which only a Pod on its node entitles it to.
func (c *Cluster) SecretRequest(ctx context.Context, _ int) (Request, error) {
	const name = "mounted"
	pod := &corev1.Pod{ObjectMeta: named(name), Spec: corev1.PodSpec{
		NodeName: dataset.NodeName(0), ServiceAccountName: name, Containers: []corev1.Container{{Name: name, Image: name}},
		Volumes: []corev1.Volume{{Name: name, VolumeSource: corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{SecretName: name}}}},
	}}
	get := func(ctx context.Context, _ int) error {
		return c.kubelets[0].Get().AbsPath(inNamespace, "secrets", name).Do(ctx).Error()
	}
	err := errors.Join(
		create(ctx, c.admin, inNamespace+"/secrets", &corev1.Secret{ObjectMeta: named(name), Data: map[string][]byte{"key": make([]byte, 2<<10)}}),
		create(ctx, c.admin, inNamespace+"/serviceaccounts", &corev1.ServiceAccount{ObjectMeta: named(name)}),
		create(ctx, c.admin, inNamespace+"/pods", pod))
	if err != nil {
		return nil, err
	}
	return get, wait.PollUntilContextTimeout(ctx, 50*time.Millisecond, time.Minute, true, func(ctx context.Context) (bool, error) { return get(ctx, 0) == nil, nil })
}
