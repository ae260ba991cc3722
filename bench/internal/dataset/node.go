package dataset

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// A node holds imagesPerNode of the cluster's images, which makes it as large as those of a real cluster.
const imagesPerNode, clusterImages = 35, 120

// NewNode returns a made-up Node as its kubelet registers it.
func NewNode(node int) *corev1.Node {
	r, name := newRandom("node", uint64(node)), NodeName(node)
	zone := "north-1" + r.pick("a", "b", "c")
	n := &corev1.Node{ObjectMeta: metav1.ObjectMeta{
		Name: name,
		Labels: map[string]string{
			"beta.kubernetes.io/arch": "amd64", "beta.kubernetes.io/os": "linux", corev1.LabelArchStable: "amd64", corev1.LabelOSStable: "linux",
			corev1.LabelHostname: name, corev1.LabelTopologyRegion: "north-1", corev1.LabelTopologyZone: zone,
			corev1.LabelInstanceTypeStable: "standard-" + r.pick("8", "16"), "example.com/pool": r.noun(),
		},
		Annotations: map[string]string{
			"csi.volume.kubernetes.io/nodeid": fmt.Sprintf(`{"disk.example.com":%q}`, r.hex(17)),
			"node.alpha.kubernetes.io/ttl":    "0", "volumes.kubernetes.io/controller-managed-attach-detach": "true",
		},
	}}
	resources := func(memory, disk int64) corev1.ResourceList {
		return corev1.ResourceList{
			corev1.ResourceCPU: resource.MustParse("8"), corev1.ResourcePods: resource.MustParse("110"), "hugepages-1Gi": {}, "hugepages-2Mi": {},
			corev1.ResourceMemory:           *resource.NewQuantity(memory<<10, resource.BinarySI),
			corev1.ResourceEphemeralStorage: *resource.NewQuantity(disk<<10, resource.BinarySI),
		}
	}
	memory, disk, machine := 32_000_000+r.Int64N(10_000), 100_000_000+r.Int64N(10_000), r.uid()
	n.Status = corev1.NodeStatus{
		Capacity: resources(memory, disk), Allocatable: resources(memory-102_400, disk*9/10),
		Addresses: []corev1.NodeAddress{
			{Type: corev1.NodeInternalIP, Address: fmt.Sprintf("192.168.%d.%d", node/250, 1+node%250)}, {Type: corev1.NodeHostName, Address: name},
		},
		DaemonEndpoints: corev1.NodeDaemonEndpoints{KubeletEndpoint: corev1.DaemonEndpoint{Port: 10250}},
		NodeInfo: corev1.NodeSystemInfo{
			MachineID: strings.ReplaceAll(machine, "-", ""), SystemUUID: machine, BootID: r.uid(), KernelVersion: "6.8.0-45-generic", OSImage: "Ubuntu 24.04.1 LTS",
			ContainerRuntimeVersion: "containerd://2.1.4", KubeletVersion: "v1.38.0", OperatingSystem: "linux", Architecture: "amd64",
		},
	}
	started := after(r.IntN(86400))
	for _, c := range []corev1.NodeCondition{
		{Type: corev1.NodeNetworkUnavailable, Status: corev1.ConditionFalse, Reason: "RouteCreated", Message: "the network plugin has made a route"},
		{Type: corev1.NodeMemoryPressure, Status: corev1.ConditionFalse, Reason: "KubeletHasSufficientMemory", Message: "kubelet has sufficient memory available"},
		{Type: corev1.NodeDiskPressure, Status: corev1.ConditionFalse, Reason: "KubeletHasNoDiskPressure", Message: "kubelet has no disk pressure"},
		{Type: corev1.NodePIDPressure, Status: corev1.ConditionFalse, Reason: "KubeletHasSufficientPID", Message: "kubelet has sufficient PID available"},
		{Type: corev1.NodeReady, Status: corev1.ConditionTrue, Reason: "KubeletReady", Message: "kubelet is posting ready status"},
	} {
		c.LastHeartbeatTime, c.LastTransitionTime = started, started
		n.Status.Conditions = append(n.Status.Conditions, c)
	}
	for _, i := range r.Perm(clusterImages)[:imagesPerNode] {
		image := newRandom("image", uint64(i))
		n.Status.Images = append(n.Status.Images, corev1.ContainerImage{
			Names:     []string{fmt.Sprintf("example.com/%s/%s:v1.%d.%d", image.noun(), image.phrase(), image.IntN(30), image.IntN(10))},
			SizeBytes: image.Int64N(500_000_000),
		})
	}
	return n
}
