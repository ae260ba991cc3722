package dataset

import (
	"fmt"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
)

var nouns = strings.Fields(`account archive audit backend billing broker bucket cache catalog checkout cluster config cursor
	digest export feed gateway health image index ingest invoice journal ledger lookup media metrics mirror notify order
	payment policy profile proxy queue quota region relay replica report router schema search session shard socket
	storage stream tenant ticket token trace upload vault webhook worker`)

func (r random) noun() string   { return r.pick(nouns...) }
func (r random) phrase() string { return r.noun() + "-" + r.noun() }

func (r random) setting() string {
	return r.pick("true", "30s", strconv.Itoa(r.IntN(5000)), r.phrase(), "/var/lib/"+r.noun()+"/"+r.phrase(),
		fmt.Sprintf("https://%s.%s.svc:%d", r.phrase(), r.noun(), 8000+r.IntN(999)))
}

// newPod returns a Pod as its controller submits it.
func newPod(r random) *corev1.Pod {
	app, revision := r.phrase(), r.word(9)
	owner := metav1.OwnerReference{APIVersion: "apps/v1", Kind: "ReplicaSet", Name: app + "-" + revision, UID: types.UID(r.uid()), Controller: new(true), BlockOwnerDeletion: new(true)}
	labels := map[string]string{r.pick("app", "app.kubernetes.io/name"): app, "pod-template-hash": revision}
	if r.oneIn(3) {
		owner.Kind, owner.Name = r.pick("DaemonSet", "StatefulSet"), app
		labels = map[string]string{"app": app, "controller-revision-hash": revision, "pod-template-generation": strconv.Itoa(1 + r.IntN(9))}
	}
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: owner.Name + "-" + r.word(5), GenerateName: owner.Name + "-", Labels: labels, OwnerReferences: []metav1.OwnerReference{owner}},
		Spec: corev1.PodSpec{
			RestartPolicy: corev1.RestartPolicyAlways, DNSPolicy: corev1.DNSClusterFirst, SchedulerName: corev1.DefaultSchedulerName,
			ServiceAccountName: app, DeprecatedServiceAccount: app, SecurityContext: &corev1.PodSecurityContext{}, //nolint:staticcheck // The server stores both names.
			TerminationGracePeriodSeconds: new(int64(30)), EnableServiceLinks: new(true),
		},
	}
	for range r.IntN(3) {
		labels[r.pick("app.kubernetes.io/", "example.com/", "")+r.noun()] = r.phrase()
	}
	if r.oneIn(2) {
		pod.Annotations = map[string]string{"checksum/config": r.hex(64)}
		for range r.IntN(4) {
			pod.Annotations[r.noun()+".example.com/"+r.noun()] = r.setting()
		}
	}
	for i := range r.IntN(5) {
		pod.Spec.Volumes = append(pod.Spec.Volumes, newVolume(r, r.noun()+strconv.Itoa(i)))
	}
	pod.Spec.Containers = []corev1.Container{newContainer(r, app, pod.Spec.Volumes)}
	if r.oneIn(6) {
		pod.Spec.Containers = append(pod.Spec.Containers, newContainer(r, r.noun(), pod.Spec.Volumes))
	}
	if r.oneIn(8) {
		pod.Spec.InitContainers = []corev1.Container{newContainer(r, "init-"+r.noun(), pod.Spec.Volumes)}
	}
	if r.oneIn(3) {
		pod.Spec.NodeSelector = map[string]string{"example.com/pool": r.noun()}
	}
	return pod
}

func newVolume(r random, name string) corev1.Volume {
	mode := new(int32(0o644))
	sources := []corev1.VolumeSource{
		{EmptyDir: &corev1.EmptyDirVolumeSource{}},
		{HostPath: &corev1.HostPathVolumeSource{Path: "/var/lib/" + r.phrase(), Type: new(corev1.HostPathDirectoryOrCreate)}},
		{Secret: &corev1.SecretVolumeSource{SecretName: r.phrase(), DefaultMode: mode}},
		{ConfigMap: &corev1.ConfigMapVolumeSource{LocalObjectReference: corev1.LocalObjectReference{Name: r.phrase()}, DefaultMode: mode}},
	}
	return corev1.Volume{Name: name, VolumeSource: sources[r.IntN(len(sources))]}
}

func newContainer(r random, name string, volumes []corev1.Volume) corev1.Container {
	c := corev1.Container{
		Name: name, Image: fmt.Sprintf("registry.example.com/%s/%s:v%d.%d.%d", r.noun(), name, r.IntN(4), r.IntN(30), r.IntN(9)),
		ImagePullPolicy: corev1.PullIfNotPresent, TerminationMessagePath: corev1.TerminationMessagePathDefault, TerminationMessagePolicy: corev1.TerminationMessageReadFile,
	}
	for range r.IntN(10) {
		c.Args = append(c.Args, "--"+r.phrase()+"="+r.setting())
	}
	for i := range r.IntN(5) {
		variable := corev1.EnvVar{Name: strings.ToUpper(r.noun()+"_"+r.noun()) + strconv.Itoa(i), Value: r.setting()}
		if r.oneIn(3) {
			variable.Value, variable.ValueFrom = "", &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{APIVersion: "v1", FieldPath: r.pick("metadata.name", "metadata.namespace", "spec.nodeName")}}
		}
		c.Env = append(c.Env, variable)
	}
	for _, volume := range volumes {
		c.VolumeMounts = append(c.VolumeMounts, corev1.VolumeMount{Name: volume.Name, MountPath: r.pick("/etc/", "/var/run/", "/srv/") + volume.Name, ReadOnly: r.oneIn(2)})
	}
	if r.oneIn(2) {
		port := 8000 + r.Int32N(999)
		c.Ports = []corev1.ContainerPort{{Name: "http", ContainerPort: port, Protocol: corev1.ProtocolTCP}}
		c.ReadinessProbe = &corev1.Probe{
			ProbeHandler:   corev1.ProbeHandler{HTTPGet: &corev1.HTTPGetAction{Path: r.pick("/readyz", "/healthz"), Port: intstr.FromInt32(port), Scheme: corev1.URISchemeHTTP}},
			TimeoutSeconds: 1 + r.Int32N(9), PeriodSeconds: 10, SuccessThreshold: 1, FailureThreshold: 3,
		}
		if r.oneIn(2) {
			c.LivenessProbe = c.ReadinessProbe
		}
	}
	if r.oneIn(3) {
		c.Resources.Requests = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse(r.pick("10m", "100m", "250m", "2"))}
	}
	if r.oneIn(3) {
		c.SecurityContext = &corev1.SecurityContext{AllowPrivilegeEscalation: new(false), ReadOnlyRootFilesystem: new(true)}
	}
	return c
}

// admit adds what the server's default admission plugins do, which has no manager.
func admit(r random, pod *corev1.Pod) {
	pod.UID, pod.CreationTimestamp = types.UID(r.uid()), after(0)
	spec, token := &pod.Spec, "kube-api-access-"+r.word(5)
	spec.Priority, spec.PreemptionPolicy = new(int32(0)), new(corev1.PreemptLowerPriority)
	for _, taint := range []string{corev1.TaintNodeNotReady, corev1.TaintNodeUnreachable} {
		spec.Tolerations = append(spec.Tolerations, corev1.Toleration{Key: taint, Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoExecute, TolerationSeconds: new(int64(300))})
	}
	if r.oneIn(4) {
		return // It has opted out of a token.
	}
	spec.Volumes = append(spec.Volumes, corev1.Volume{Name: token, VolumeSource: corev1.VolumeSource{Projected: &corev1.ProjectedVolumeSource{
		DefaultMode: new(int32(0o644)),
		Sources: []corev1.VolumeProjection{
			{ServiceAccountToken: &corev1.ServiceAccountTokenProjection{Path: "token", ExpirationSeconds: new(int64(3607))}},
			{ConfigMap: &corev1.ConfigMapProjection{LocalObjectReference: corev1.LocalObjectReference{Name: "kube-root-ca.crt"}, Items: []corev1.KeyToPath{{Key: "ca.crt", Path: "ca.crt"}}}},
			{DownwardAPI: &corev1.DownwardAPIProjection{Items: []corev1.DownwardAPIVolumeFile{{Path: "namespace", FieldRef: &corev1.ObjectFieldSelector{APIVersion: "v1", FieldPath: "metadata.namespace"}}}}},
		},
	}}})
	for _, containers := range [][]corev1.Container{spec.InitContainers, spec.Containers} {
		for i := range containers {
			containers[i].VolumeMounts = append(containers[i].VolumeMounts, corev1.VolumeMount{Name: token, MountPath: "/var/run/secrets/kubernetes.io/serviceaccount", ReadOnly: true})
		}
	}
}
