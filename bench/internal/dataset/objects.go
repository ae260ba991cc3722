package dataset

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/yaml"

	"github.com/crowsnest/crowsnest/bench/internal/check"
)

// stampAnnotation sorts first, which keeps the stamp near the start of the encoded object.
const stampAnnotation = "a.example.com/stamp"

// A Generator makes stored values.
type Generator struct {
	exemplar corev1.Pod
	protobuf runtime.Encoder
}

// NewGenerator reads the exemplar Pod of k8s.io/apiserver from the module cache.
func NewGenerator() (*Generator, error) {
	dir, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "k8s.io/apiserver").Output()
	if err != nil {
		return nil, fmt.Errorf("finding k8s.io/apiserver with go list, which must run inside this module: %w", err)
	}
	text, err := os.ReadFile(filepath.Join(strings.TrimSpace(string(dir)), "pkg/storage/testing/testdata/exemplar_pod.yaml"))
	if err != nil {
		return nil, err
	}
	g := &Generator{protobuf: protobuf.NewSerializer(nil, nil)}
	return g, yaml.Unmarshal(text, &g.exemplar)
}

// Value returns the object that the stamp names, as etcd stores it.
func (g *Generator) Value(shape Shape, stamp check.Stamp) ([]byte, error) {
	i := stamp.Index
	w, r := workloadOf(i), newRandom(objectStream, i)
	meta := metav1.ObjectMeta{
		Namespace:         Namespace(i),
		Name:              Name(i),
		UID:               types.UID(r.uid()),
		CreationTimestamp: metav1.NewTime(g.exemplar.CreationTimestamp.Add(time.Duration(r.IntN(30*86400)) * time.Second)),
		Labels:            map[string]string{IDLabel: strconv.Itoa(i), "app.kubernetes.io/name": w.name},
		Annotations:       map[string]string{stampAnnotation: stamp.String()},
	}
	var object runtime.Object
	switch shape {
	case Small:
		meta.Labels[TenLabel] = strconv.Itoa(i / 10)
		object = &corev1.ConfigMap{ObjectMeta: meta, Data: map[string]string{
			"endpoint": "https://" + w.name + "." + meta.Namespace + ".svc.cluster.local:8443",
			"holder":   r.uid(),
			"settings": fmt.Sprintf("logLevel: %s\nworkers: %d\nchecksum: %s\n", w.pick("info", "debug"), w.IntN(64), w.hex(64)),
		}}
	case Secrets:
		key := make([]byte, 4096)
		for j := range key {
			key[j] = byte(r.Uint32())
		}
		object = &corev1.Secret{ObjectMeta: meta, Type: corev1.SecretTypeOpaque, Data: map[string][]byte{"key": key}}
	default:
		object = g.pod(meta, w, r)
	}
	object.GetObjectKind().SetGroupVersionKind(shape.Kind())
	if shape == Unstructured {
		return json.Marshal(object)
	}
	return runtime.Encode(g.protobuf, object)
}

// pod varies the exemplar: by w what a template fixes, and by r what differs between replicas.
func (g *Generator) pod(meta metav1.ObjectMeta, w workload, r random) *corev1.Pod {
	pod := g.exemplar.DeepCopy()
	pod.ResourceVersion = ""
	pod.Namespace, pod.Name, pod.UID, pod.CreationTimestamp = meta.Namespace, meta.Name, meta.UID, meta.CreationTimestamp
	pod.GenerateName = w.name + "-" + w.hash + "-"
	pod.OwnerReferences[0].Name, pod.OwnerReferences[0].UID = w.name+"-"+w.hash, types.UID(w.uid())
	pod.Annotations[stampAnnotation] = meta.Annotations[stampAnnotation]
	pod.Annotations["vault.hashicorp.com/role"] = w.name + "-db"
	version := fmt.Sprintf("v%d.%d.%d", w.IntN(5), w.IntN(30), w.IntN(10))
	pod.Labels[IDLabel] = meta.Labels[IDLabel]
	pod.Labels["app.kubernetes.io/name"], pod.Labels["name"], pod.Labels["svc"] = w.name, w.name, w.name+"-svc"
	pod.Labels["app.kubernetes.io/instance"] = w.name + "-primary"
	pod.Labels["app.kubernetes.io/version"] = version
	pod.Labels["pod-template-hash"] = w.hash
	pod.Labels["env"], pod.Labels["track"] = w.pick("production", "staging"), w.pick("stable", "canary")

	now := meta.CreationTimestamp.Time
	later := func() metav1.Time {
		now = now.Add(time.Duration(r.IntN(4)) * time.Second)
		return metav1.NewTime(now)
	}
	pod.Status.StartTime = new(later())
	for i := range pod.Status.Conditions {
		pod.Status.Conditions[i].LastTransitionTime = later()
	}
	for i := range pod.ManagedFields {
		pod.ManagedFields[i].Time = new(later())
	}

	node := r.IntN(1000)
	pod.Spec.NodeName = fmt.Sprintf("worker-%d", node)
	pod.Status.HostIP = fmt.Sprintf("192.168.%d.%d", node/250, node%250+1)
	pod.Status.PodIP = fmt.Sprintf("10.%d.%d.%d", 240+node/250, node%250, r.IntN(250)+2)
	pod.Status.HostIPs[0].IP, pod.Status.PodIPs[0].IP = pod.Status.HostIP, pod.Status.PodIP

	oldToken, token := pod.Spec.Volumes[2].Name, "kube-api-access-"+r.word(5)
	pod.Spec.Volumes[0].ConfigMap.Name, pod.Spec.Volumes[1].Secret.SecretName, pod.Spec.Volumes[2].Name = w.name, w.name, token
	vary := func(containers []corev1.Container, statuses []corev1.ContainerStatus) {
		for i := range containers {
			c, s := &containers[i], &statuses[i]
			repository := "registry.example.com/" + w.name + "/" + c.Name
			c.Image = repository + ":" + version
			c.VolumeMounts[slices.IndexFunc(c.VolumeMounts, func(m corev1.VolumeMount) bool { return m.Name == oldToken })].Name = token
			s.VolumeMounts[slices.IndexFunc(s.VolumeMounts, func(m corev1.VolumeMountStatus) bool { return m.Name == oldToken })].Name = token
			if c.Resources.Requests != nil {
				c.Resources.Requests[corev1.ResourceCPU] = resource.MustParse(w.pick("5m", "100m", "250m", "2"))
			}
			s.Image, s.ImageID, s.ContainerID = c.Image, repository+"@sha256:"+w.hex(64), "containerd://"+r.hex(64)
			if t := s.State.Terminated; t != nil {
				t.ContainerID, t.StartedAt, t.FinishedAt = s.ContainerID, later(), later()
			}
			if running := s.State.Running; running != nil {
				running.StartedAt = later()
			}
		}
	}
	vary(pod.Spec.InitContainers, pod.Status.InitContainerStatuses)
	vary(pod.Spec.Containers, pod.Status.ContainerStatuses)
	return pod
}
