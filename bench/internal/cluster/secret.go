package cluster

import (
	"context"
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/crowsnest/crowsnest/bench/internal/dataset"
)

// SecretRequest returns a kubelet's get of a Secret, which only a Pod on its node entitles it to.
func (c *Cluster) SecretRequest(ctx context.Context) (func(context.Context) error, error) {
	const name = "mounted"
	pod := &corev1.Pod{ObjectMeta: named(name), Spec: corev1.PodSpec{
		NodeName: dataset.NodeName(0), ServiceAccountName: name, Containers: []corev1.Container{{Name: name, Image: name}},
		Volumes: []corev1.Volume{{Name: name, VolumeSource: corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{SecretName: name}}}},
	}}
	get := func(ctx context.Context) error {
		return c.kubelets[0].Get().AbsPath(inNamespace, "secrets", name).Do(ctx).Error()
	}
	err := errors.Join(
		create(ctx, c.admin, inNamespace+"/secrets", &corev1.Secret{ObjectMeta: named(name), Data: map[string][]byte{"key": make([]byte, 2<<10)}}),
		create(ctx, c.admin, inNamespace+"/serviceaccounts", &corev1.ServiceAccount{ObjectMeta: named(name)}),
		create(ctx, c.admin, inNamespace+"/pods", pod))
	if err != nil {
		return nil, err
	}
	return get, wait.PollUntilContextTimeout(ctx, 50*time.Millisecond, time.Minute, true, func(ctx context.Context) (bool, error) { return get(ctx) == nil, nil })
}
