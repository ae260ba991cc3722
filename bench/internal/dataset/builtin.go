package dataset

import (
	"errors"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/managedfields"
	"k8s.io/client-go/applyconfigurations"
	"k8s.io/client-go/kubernetes/scheme"
)

// builtinSamples is prime, so that it shares no period with nodes or workloads.
const builtinSamples = 61

// Builtin returns made-up Pods of many shapes. Their size and variety are set so that Crowsnest
// gains no more on them than on Pods from a real cluster; bench/method.md has the comparison.
func Builtin() (*Corpus, error) {
	converter := applyconfigurations.NewTypeConverter(scheme.Scheme)
	manager := func(subresource string) (*managedfields.FieldManager, error) {
		return managedfields.NewDefaultFieldManager(converter, scheme.Scheme, scheme.Scheme, scheme.Scheme, Pod, Pod.GroupVersion(), subresource, nil)
	}
	creates, err1 := manager("")
	statuses, err2 := manager("status")
	if err := errors.Join(err1, err2); err != nil {
		return nil, err
	}
	samples := make([]*unstructured.Unstructured, builtinSamples)
	for i := range samples {
		pod, err := runPod(newRandom("pod", uint64(i)), creates, statuses)
		if err != nil {
			return nil, err
		}
		fields, err := runtime.DefaultUnstructuredConverter.ToUnstructured(pod)
		if err != nil {
			return nil, err
		}
		samples[i] = &unstructured.Unstructured{Object: fields}
		samples[i].SetGroupVersionKind(Pod)
	}
	return newCorpus(samples)
}

// runPod takes a Pod through the writes of its life, so that its managed fields are the real ones.
func runPod(r random, creates, statuses *managedfields.FieldManager) (*corev1.Pod, error) {
	created, err := creates.Update(&corev1.Pod{}, newPod(r), "kube-controller-manager")
	if err != nil {
		return nil, err
	}
	admitted := created.(*corev1.Pod)
	admit(r, admitted)
	running := admitted.DeepCopy()
	running.Status = newStatus(r, running.Spec)
	updated, err := statuses.Update(admitted, running, "kubelet")
	if err != nil {
		return nil, err
	}
	pod := updated.(*corev1.Pod)
	for i := range pod.ManagedFields {
		pod.ManagedFields[i].Time = new(metav1.NewTime(epoch))
		if pod.ManagedFields[i].Subresource != "" {
			pod.ManagedFields[i].Time = new(after(9))
		}
	}
	return pod, nil
}
