package dataset

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"strconv"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
)

// Marks stand in a sample for the values that are known by their place, and not by their look.
const (
	apiVersionMark = "@@apiVersion@@"
	kindMark       = "@@kind@@"
	namespaceMark  = "@@namespace@@"
	nameMark       = "@@name@@"
	uidMark        = "@@uid@@"
	idMark         = "@@id@@"
	stampMark      = "@@stamp@@"
	workloadMark   = "@@workload@@"
	hashMark       = "@@hash@@"
	nodeMark       = "@@node@@"
	hostIPMark     = "@@hostIP@@"
	podIPMark      = "@@podIP@@"
	conditionMark  = "@@condition@@"
	updatedMark    = "@@updated@@"
)

var marks = map[string]part{
	apiVersionMark: func(r replica) string { return r.dataset.Kind.GroupVersion().String() },
	kindMark:       func(r replica) string { return r.dataset.Kind.Kind },
	namespaceMark:  func(r replica) string { return r.name().Namespace },
	nameMark:       func(r replica) string { return r.name().Name },
	uidMark:        func(r replica) string { return r.own("uid").uid() },
	idMark:         func(r replica) string { return strconv.Itoa(r.index) },
	stampMark:      func(r replica) string { return r.stamp.String() },
	conditionMark:  func(r replica) string { return [...]string{"True", "False"}[r.updates%2] },
	updatedMark: func(r replica) string {
		return epoch.Add(r.age() + time.Duration(9+r.updates*(1+r.own("updated").IntN(86400)))*time.Second).Format(time.RFC3339)
	},
	workloadMark: replica.workloadName,
	hashMark:     replica.workloadHash,
	nodeMark:     func(r replica) string { return NodeName(Node(r.index)) },
	hostIPMark:   func(r replica) string { return fmt.Sprintf("192.168.%d.%d", Node(r.index)/250, Node(r.index)%250+1) },
	podIPMark: func(r replica) string {
		return fmt.Sprintf("10.%d.%d.%d", 128+Node(r.index)/250, Node(r.index)%250, r.index%PerNode*8+2)
	},
}

// mark returns a copy of the sample that holds marks, and a template that lacks only its parts.
func mark(sample *unstructured.Unstructured) (map[string]any, template, error) {
	object := runtime.DeepCopyJSON(sample.Object)
	var meta metav1.ObjectMeta
	fields, _ := object["metadata"].(map[string]any)
	if err := runtime.DefaultUnstructuredConverter.FromUnstructured(fields, &meta); err != nil {
		return nil, template{}, fmt.Errorf("its metadata: %w", err)
	}
	t := markMeta(&meta)
	var err error
	if object["metadata"], err = runtime.DefaultUnstructuredConverter.ToUnstructured(&meta); err != nil {
		return nil, t, err
	}
	object["apiVersion"], object["kind"] = apiVersionMark, kindMark
	if condition := lastOf(object, "status", "conditions"); condition["lastTransitionTime"] != nil {
		condition["status"], condition["lastTransitionTime"] = conditionMark, updatedMark
	}
	if manager := lastOf(object, "metadata", "managedFields"); manager != nil {
		manager["time"] = updatedMark
	}
	switch sample.GroupVersionKind() {
	case Pod:
		err = markPod(object)
	case secret:
		markSecret(object)
	}
	return object, t, err
}

// lastOf returns the last object in the list at a path, or nil.
func lastOf(object map[string]any, path ...string) (last map[string]any) {
	field, _, _ := unstructured.NestedFieldNoCopy(object, path...)
	if list, _ := field.([]any); len(list) > 0 {
		last, _ = list[len(list)-1].(map[string]any)
	}
	return last
}

func markMeta(meta *metav1.ObjectMeta) template {
	stem, owner := meta.Name, cmp.Or(string(meta.UID), meta.Namespace+"/"+meta.Name)
	if controller := metav1.GetControllerOfNoCopy(meta); controller != nil {
		stem, owner = cmp.Or(controller.Name, stem), cmp.Or(string(controller.UID), owner)
		controller.Name = workloadMark
	}
	for key, value := range meta.Labels {
		switch {
		case key == "pod-template-hash", key == "controller-revision-hash":
			stem, meta.Labels[key] = strings.TrimSuffix(stem, "-"+value), hashMark
		case value == meta.Name:
			meta.Labels[key] = nameMark
		case len(value) > 2 && strings.HasPrefix(meta.Name, value):
			meta.Labels[key] = workloadMark
		}
	}
	if meta.GenerateName != "" {
		meta.GenerateName = workloadMark + "-"
	}
	for i := range meta.ManagedFields {
		meta.ManagedFields[i].APIVersion = apiVersionMark
	}
	meta.Namespace, meta.Name, meta.UID, meta.ResourceVersion = namespaceMark, nameMark, uidMark, ""
	meta.SetSelfLink("")
	metav1.SetMetaDataLabel(meta, IDLabel, idMark)
	metav1.SetMetaDataAnnotation(meta, stampAnnotation, stampMark)
	return template{stem: plainStem(stem), owner: hash(owner)}
}

// plainStem makes a name fit for a label's value, with room for two suffixes.
func plainStem(name string) string {
	name = strings.Map(func(c rune) rune {
		if 'a' <= c && c <= 'z' || '0' <= c && c <= '9' {
			return c
		}
		return '-'
	}, strings.ToLower(name))
	return cmp.Or(strings.Trim(name[:min(len(name), 40)], "-"), "object")
}

// markPod puts every Pod on a node, and gives an address to those that have one.
func markPod(pod map[string]any) error {
	status, _ := pod["status"].(map[string]any)
	for field, mark := range map[string]string{"podIP": podIPMark, "hostIP": hostIPMark} {
		if status[field] != nil {
			status[field] = mark
		}
		if addresses, _ := status[field+"s"].([]any); len(addresses) > 0 {
			addresses[0] = map[string]any{"ip": mark}
		}
	}
	return unstructured.SetNestedField(pod, nodeMark, "spec", "nodeName")
}

// markSecret gives each copy random values of the sample's lengths.
func markSecret(secret map[string]any) {
	data, _ := secret["data"].(map[string]any)
	for key, value := range data {
		if text, ok := value.(string); ok {
			data[key] = fmt.Sprintf("@@bytes:%d:%d@@", base64.RawStdEncoding.DecodedLen(len(strings.TrimRight(text, "="))), hash(key))
		}
	}
}
