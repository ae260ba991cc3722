package dataset

import (
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func after(seconds int) metav1.Time {
	return metav1.NewTime(epoch.Add(time.Duration(seconds) * time.Second))
}

// newStatus returns what a kubelet reports of a Pod that runs. Each copy gets its own addresses.
func newStatus(r random, spec corev1.PodSpec) corev1.PodStatus {
	status := corev1.PodStatus{
		Phase: corev1.PodRunning, QOSClass: corev1.PodQOSBurstable, StartTime: new(after(0)),
		HostIP: "192.168.0.1", PodIP: "10.128.0.2", PodIPs: []corev1.PodIP{{IP: "10.128.0.2"}},
	}
	for i, condition := range []corev1.PodConditionType{corev1.PodScheduled, corev1.PodInitialized, corev1.ContainersReady, corev1.PodReady} {
		status.Conditions = append(status.Conditions, corev1.PodCondition{Type: condition, Status: corev1.ConditionTrue, LastTransitionTime: after(i / 2 * 9)})
	}
	for _, c := range spec.InitContainers {
		s := newContainerStatus(r, c)
		s.State.Terminated = &corev1.ContainerStateTerminated{Reason: "Completed", ContainerID: s.ContainerID, StartedAt: after(2), FinishedAt: after(3)}
		status.InitContainerStatuses = append(status.InitContainerStatuses, s)
	}
	for _, c := range spec.Containers {
		s := newContainerStatus(r, c)
		s.Started, s.State.Running = new(true), &corev1.ContainerStateRunning{StartedAt: after(6)}
		if r.oneIn(4) {
			s.RestartCount = 1 + r.Int32N(5)
			s.LastTerminationState.Terminated = &corev1.ContainerStateTerminated{ExitCode: 1, Reason: "Error", ContainerID: "containerd://" + r.hex(64), StartedAt: after(4), FinishedAt: after(5)}
		}
		status.ContainerStatuses = append(status.ContainerStatuses, s)
	}
	return status
}

func newContainerStatus(r random, c corev1.Container) corev1.ContainerStatus {
	repository, _, _ := strings.Cut(c.Image, ":")
	return corev1.ContainerStatus{Name: c.Name, Ready: true, Image: c.Image, ImageID: repository + "@sha256:" + r.hex(64), ContainerID: "containerd://" + r.hex(64)}
}
