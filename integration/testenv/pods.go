package testenv

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	clientv3 "go.etcd.io/etcd/client/v3"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/apis/example"

	"github.com/crowsnest/crowsnest/internal/expect"
)

// Pod returns a Pod with an ID of the form "namespace/name" and labels of the form "key=value".
func Pod(id string, labels ...string) *example.Pod {
	namespace, name, _ := strings.Cut(id, "/")
	pod := &example.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}}
	SetLabels(labels...)(pod)
	return pod
}

// ManyPods returns n Pods of one namespace, in key order, that carry size bytes of annotation each.
func ManyPods(namespace string, n, size int, labels ...string) []*example.Pod {
	pods := make([]*example.Pod, n)
	for i := range pods {
		pods[i] = Pod(fmt.Sprintf("%s/pod-%05d", namespace, i), labels...)
		if size > 0 {
			pods[i].Annotations = map[string]string{"padding": strings.Repeat("x", size)}
		}
	}
	return pods
}

// SetLabels returns a change that sets labels of the form "key=value".
func SetLabels(labels ...string) func(*example.Pod) {
	return func(pod *example.Pod) {
		for _, label := range labels {
			key, value, _ := strings.Cut(label, "=")
			metav1.SetMetaDataLabel(&pod.ObjectMeta, key, value)
		}
	}
}

// Touch changes a Pod without changing what selects it.
func Touch(pod *example.Pod) { pod.Generation++ }

// ID returns "namespace/name".
func ID(pod *example.Pod) string { return pod.Namespace + "/" + pod.Name }

// RV formats a revision as a resource version.
func RV(revision int64) string { return strconv.FormatInt(revision, 10) }

// Revision returns the resource version of an object or list as a number, or 0 if it is none.
func Revision(obj interface{ GetResourceVersion() string }) int64 {
	revision, _ := strconv.ParseInt(obj.GetResourceVersion(), 10, 64)
	return revision
}

// State maps the ID of each Pod of a collection to the revision of its last change.
type State map[string]int64

// StateOf returns what a list shows.
func StateOf(list *example.PodList) State {
	state := State{}
	for i := range list.Items {
		state[ID(&list.Items[i])] = Revision(&list.Items[i])
	}
	return state
}

// Equal returns nil if the states are equal, and otherwise an error that shows the difference.
func (s State) Equal(want State) error {
	if diff := cmp.Diff(want, s); diff != "" {
		return fmt.Errorf("wrong state (-want +got):\n%s", diff)
	}
	return nil
}

// EtcdKey returns the key in etcd of the Pod with an ID.
func (r *Resource) EtcdKey(id string) string { return path.Join("/", r.Config.Prefix, r.Prefix, id) }

// State reads a resource's state from etcd itself, at a revision or, given 0, now.
func (e *Etcd) State(r *Resource, revision int64) State {
	e.t.Helper()
	prefix := r.EtcdKey("") + "/"
	ctx, cancel := context.WithTimeout(context.Background(), Timeout)
	defer cancel()
	resp, err := e.Client.Get(ctx, prefix, clientv3.WithPrefix(), clientv3.WithKeysOnly(), clientv3.WithRev(revision))
	expect.NoError(e.t, err)
	state := State{}
	for _, kv := range resp.Kvs {
		state[strings.TrimPrefix(string(kv.Key), prefix)] = kv.ModRevision
	}
	return state
}

// ExpectCurrent fails the test unless a consistent list of the store shows what etcd holds.
func (e *Etcd) ExpectCurrent(t testing.TB, store *Store) {
	t.Helper()
	expect.NoError(t, StateOf(store.MustList(t, Query{})).Equal(e.State(store.Resource, 0)))
}

// Seed writes Pods to etcd past any store and transformer, and returns the last revision.
// A revision has many of them, except on kine.
func (e *Etcd) Seed(r *Resource, pods []*example.Pod, opts ...clientv3.OpOption) int64 {
	e.t.Helper()
	const maxOps, maxBytes = 100, 1 << 20
	puts := make([]clientv3.Op, len(pods))
	largest := 1
	for i, pod := range pods {
		value, err := runtime.Encode(r.Config.Codec, pod)
		expect.NoError(e.t, err)
		puts[i] = clientv3.OpPut(r.EtcdKey(ID(pod)), string(value), opts...)
		largest = max(largest, len(value))
	}
	var revision int64
	if OnKine() {
		for _, put := range puts {
			var err error
			revision, err = e.putOnKine(e.t.Context(), put)
			expect.NoError(e.t, err)
		}
		return revision
	}
	for batch := range slices.Chunk(puts, max(1, min(maxOps, maxBytes/largest))) {
		resp, err := e.Client.Txn(e.t.Context()).Then(batch...).Commit()
		expect.NoError(e.t, err)
		revision = resp.Header.Revision
	}
	return revision
}

// Write writes a raw value and returns its revision.
func (e *Etcd) Write(ctx context.Context, key, value string) (int64, error) {
	if OnKine() {
		return e.putOnKine(ctx, clientv3.OpPut(key, value))
	}
	resp, err := e.Client.Put(ctx, key, value)
	if err != nil {
		return 0, err
	}
	return resp.Header.Revision, nil
}

// Put is Write that fails the test on an error.
func (e *Etcd) Put(key, value string) int64 {
	e.t.Helper()
	revision, err := e.Write(e.t.Context(), key, value)
	expect.NoError(e.t, err)
	return revision
}

// WriteElsewhere adds n revisions that touch no resource, and returns the last.
func (e *Etcd) WriteElsewhere(n int) (revision int64) {
	e.t.Helper()
	for range n {
		revision = e.Put("elsewhere", "")
	}
	return revision
}

// CompactKey is where API servers announce compactions.
const CompactKey = "compact_rev_key"

// Compact drops the history before a revision and announces that, as an API server's compactor
// does. The announcement takes one revision.
func (e *Etcd) Compact(revision int64) {
	e.t.Helper()
	e.Put(CompactKey, RV(revision))
	_, err := e.Client.Compact(e.t.Context(), revision)
	expect.NoError(e.t, err)
}
