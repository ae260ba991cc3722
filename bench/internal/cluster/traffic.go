package cluster

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crowsnest/crowsnest/bench/internal/dataset"
)

// stride is prime, so that its multiples visit all Pods, and neighbours far apart in time.
const stride = 7919

// Run makes the cluster's requests for a time, and returns how many events the watches have had. It fails
// if any is missing, or if the server could not keep up.
func (c *Cluster) Run(ctx context.Context, duration time.Duration) (events int, err error) {
	nodes, pods := float64(len(c.kubelets)), float64(len(c.pods))
	leases := make([]*coordinationv1.Lease, len(c.kubelets))
	group, running := errgroup.WithContext(ctx)
	start := time.Now()
	for _, work := range []struct {
		perSecond float64
		do        func(ctx context.Context, i int) error
	}{
		// The first two are a kubelet's own periods.
		{nodes / 10, func(ctx context.Context, i int) error { return c.renewLease(ctx, leases, i%len(leases)) }},
		{nodes / 300, c.reportNode},
		{pods / 1000, c.reportPod},
		{3 * pods / 1000, c.getPod},
		{5, c.updateSlice},
		{2, c.listTable},
	} {
		group.Go(func() error {
			for i := 0; float64(i) < duration.Seconds()*work.perSecond; i++ {
				time.Sleep(time.Until(start.Add(time.Duration(float64(i) / work.perSecond * float64(time.Second)))))
				if err := work.do(running, i); err != nil {
					return err
				}
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return 0, err
	}
	if late := time.Since(start) - duration; late > 10*time.Second {
		return 0, fmt.Errorf("the requests ended %s late", late.Round(time.Second))
	}
	time.Sleep(time.Until(start.Add(duration)))
	return c.watches.await(ctx)
}

func (c *Cluster) renewLease(ctx context.Context, leases []*coordinationv1.Lease, node int) error {
	kubelet, name := c.kubelets[node], dataset.NodeName(node)
	if leases[node] == nil {
		leases[node] = &coordinationv1.Lease{}
		if err := kubelet.Get().AbsPath(leasesPath, name).Do(ctx).Into(leases[node]); err != nil {
			return err
		}
	}
	lease := leases[node]
	lease.Spec.RenewTime, leases[node] = new(metav1.NowMicro()), &coordinationv1.Lease{}
	return kubelet.Put().AbsPath(leasesPath, name).Body(lease).Do(ctx).Into(leases[node])
}

// report patches a condition, as a kubelet does. The message makes every patch a change.
func (c *Cluster) report(ctx context.Context, node int, path, timeField string) (metav1.Object, error) {
	patch := fmt.Appendf(nil, `{"status":{"conditions":[{"type":"Ready",%q:%q,"message":"reported at %d"}]}}`, timeField, time.Now().UTC().Format(time.RFC3339), time.Now().UnixNano())
	obj, err := c.kubelets[node].Patch(types.StrategicMergePatchType).AbsPath(path, "status").Body(patch).Do(ctx).Get()
	if err != nil {
		return nil, fmt.Errorf("PATCH %s: %w", path, err)
	}
	return obj.(metav1.Object), nil
}

func (c *Cluster) reportNode(ctx context.Context, i int) error {
	node := i % len(c.kubelets)
	obj, err := c.report(ctx, node, nodesPath+"/"+dataset.NodeName(node), "lastHeartbeatTime")
	if err == nil {
		c.watches.wrote(obj, byName(nodesPath, obj.GetName()))
	}
	return err
}

func (c *Cluster) reportPod(ctx context.Context, i int) error {
	pod := i * stride % len(c.pods)
	obj, err := c.report(ctx, dataset.Node(pod), c.pods[pod], "lastTransitionTime")
	if err == nil {
		c.watches.wrote(obj, topic{path: podsPath}, podsOf(dataset.Node(pod)))
	}
	return err
}

func (c *Cluster) getPod(ctx context.Context, i int) error {
	pod := (i*stride + len(c.pods)/2) % len(c.pods)
	return c.kubelets[dataset.Node(pod)].Get().AbsPath(c.pods[pod]).Do(ctx).Into(&corev1.Pod{})
}

func (c *Cluster) updateSlice(ctx context.Context, i int) error {
	stored := &discoveryv1.EndpointSlice{}
	err := c.admin.Put().AbsPath(ownSlicesPath, serviceName(i)).Body(newSlice(i)).Do(ctx).Into(stored)
	if err == nil {
		c.watches.wrote(stored, topic{path: slicesPath})
	}
	return err
}

func (c *Cluster) listTable(ctx context.Context, i int) error {
	_, err := c.admin.Get().AbsPath("/api/v1/namespaces", c.namespaceOf(i*stride%len(c.pods)), "pods").Param("limit", "500").
		SetHeader("Accept", "application/json;as=Table;g=meta.k8s.io;v=v1").DoRaw(ctx)
	return err
}
