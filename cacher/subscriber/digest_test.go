package subscriber

import (
	"encoding/json"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apiserver/pkg/apis/example"

	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestADigestFollowsContentAndNothingElse(t *testing.T) {
	objects := []Object{
		&example.Pod{},
		&example.Pod{Spec: example.PodSpec{ActiveDeadlineSeconds: new(int64(0))}},
		&example.Pod{Spec: example.PodSpec{Hostname: "a"}},
		&example.Pod{Spec: example.PodSpec{Subdomain: "a"}},
		&example.Pod{ObjectMeta: metav1.ObjectMeta{CreationTimestamp: metav1.NewTime(time.Unix(1, 0))}},
	}
	for _, text := range []string{
		`{}`, `{"a":null}`, `{"a":{}}`, `{"a":false}`, `{"a":true}`, `{"a":""}`, `{"a":1.5}`, `{"a":2.5}`,
		`{"a":[1,2]}`, `{"a":[2,1]}`, `{"a":"x","b":"y"}`, `{"a":"y","b":"x"}`, `{"a":{"b":"x"}}`,
	} {
		u := &unstructured.Unstructured{}
		expect.NoError(t, json.Unmarshal([]byte(text), &u.Object))
		objects = append(objects, u)
	}
	seen := map[digest]Object{}
	for _, obj := range objects {
		d := digestOf(obj)
		if other, ok := seen[d]; ok {
			t.Errorf("%v has the digest of %v", obj, other)
		}
		seen[d] = obj
		expect.Equal(t, "the digest of a copy", digestOf(obj.DeepCopyObject().(Object)), d)
	}
}
