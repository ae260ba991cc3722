package robustness

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/testing/correctness"

	"github.com/crowsnest/crowsnest/integration/testenv"
)

const (
	// There are few keys, so that clients collide.
	podsPerNamespace = 8
	stampAnnotation  = "stamp"
	// The pauses set the load: about 250 requests a second.
	requestPause     = 50 * time.Millisecond
	transactionPause = 150 * time.Millisecond
)

var (
	// One namespace is a prefix of the other, and "" stands for a missing label.
	namespaces = []string{"a", "ab"}
	colors     = []string{"red", "green", "blue", ""}
	nodes      = []string{"n1", "n2"}
)

func podID(i int) string {
	return fmt.Sprintf("%s/p%d", namespaces[i/podsPerNamespace], i%podsPerNamespace)
}

func podCount() int { return len(namespaces) * podsPerNamespace }

// content is what a write puts into a Pod.
type content struct{ stamp, color, node string }

func (c content) applyTo(pod *example.Pod, id string) *example.Pod {
	pod.Namespace, pod.Name, _ = strings.Cut(id, "/")
	// The count makes an update that started from a stale object visible.
	pod.Generation++
	pod.Annotations = map[string]string{stampAnnotation: c.stamp}
	pod.Labels = nil
	if c.color != "" {
		pod.Labels = map[string]string{"color": c.color}
	}
	pod.Spec.NodeName = c.node
	return pod
}

func (c content) encode(id string) []byte {
	return []byte(runtime.EncodeOrDie(testenv.ProtobufCodec, c.applyTo(&example.Pod{}, id)))
}

func etcdKey(id string) string { return etcdPrefix + resourcePrefix + id }

// client makes one request at a time.
type client struct {
	*round
	rng *rand.Rand
}

func (c client) anyContent() content {
	return content{strconv.FormatInt(c.stamps.Add(1), 10), pick(c.rng, colors...), pick(c.rng, nodes...)}
}

func (c client) anyKey() string { return resourcePrefix + podID(c.rng.IntN(podCount())) }

// recentRevision returns one of this round, often the latest.
func (c client) recentRevision() int64 {
	return max(c.start, c.reached()-c.rng.Int64N(pick[int64](c.rng, 1, 10, 200)))
}

// anyScope returns a query that at least one of the round's last writes matches.
func (c client) anyScope() testenv.Query {
	if c.rng.IntN(8) == 0 {
		namespace, name, _ := strings.Cut(idOf(c.anyKey()), "/")
		return testenv.Query{Namespace: namespace, Name: name}
	}
	return testenv.Query{
		Namespace: pick(c.rng, "", "", namespaces[0], namespaces[1]),
		Labels:    pick(c.rng, "", "", "", "color=red", "color in (green,blue)", "color!=red", "!color"),
		Fields:    pick(c.rng, "", "", "", "spec.nodeName=n1", "spec.nodeName!=n1"),
	}
}

// anyPreconditions are mostly none, and otherwise name a version that the key has had lately.
func (c client) anyPreconditions(key string) *storage.Preconditions {
	truth := c.witness.read()
	conditional, back := c.rng.IntN(3) == 0, c.rng.IntN(10)
	if pod, ok := truth[max(0, len(truth)-1-back)].state.Items[key].(*example.Pod); ok && conditional {
		return &storage.Preconditions{ResourceVersion: new(pod.ResourceVersion)}
	}
	return nil
}

func (c client) write() {
	key, content := c.anyKey(), c.anyContent()
	request := correctness.Request{Key: key}
	switch n := c.rng.IntN(10); {
	case n < 2:
		request.Op, request.Create.Object = correctness.OpCreate, content.applyTo(&example.Pod{}, idOf(key))
	case n < 4:
		request.Op = correctness.OpDelete
		request.Delete = correctness.DeleteRequest{Preconditions: c.anyPreconditions(key), ValidateDeletion: storage.ValidateAllObjectFunc}
	case n < 5:
		request.Op = correctness.OpUpdate
		request.Update.UpdateFunc = storage.SimpleUpdate(func(unchanged runtime.Object) (runtime.Object, error) { return unchanged, nil })
	default:
		request.Op = correctness.OpUpdate
		request.Update = correctness.UpdateRequest{
			Preconditions:  c.anyPreconditions(key),
			IgnoreNotFound: c.rng.IntN(2) == 0,
			UpdateFunc: storage.SimpleUpdate(func(obj runtime.Object) (runtime.Object, error) {
				return content.applyTo(obj.(*example.Pod), idOf(key)), nil
			}),
		}
	}
	// Some writers give up at once, which leaves unknown outcomes of both kinds.
	timeout := requestTimeout
	if c.rng.IntN(20) == 0 {
		timeout = time.Duration(c.rng.Int64N(int64(3 * time.Millisecond)))
	}
	if pod, ok := c.do(request, content.stamp, timeout).Object.(*example.Pod); ok {
		c.acknowledged.Store(max(c.acknowledged.Load(), testenv.Revision(pod)))
	}
}

// transact changes several keys in one revision, as no API request does, but a lease's end can.
func (c client) transact() {
	chosen := c.rng.Perm(podCount())[:2+c.rng.IntN(6)]
	slices.Sort(chosen)
	var ops []clientv3.Op
	for _, i := range chosen {
		key := etcdKey(podID(i))
		put := clientv3.OpPut(key, string(c.anyContent().encode(podID(i))))
		ops = append(ops, pick(c.rng, put, put, clientv3.OpDelete(key)))
	}
	_, _ = c.writeDirectly(ops...) // the ledger tells whether it happened
}

func (c client) read() {
	if c.rng.IntN(3) > 0 {
		c.list()
		return
	}
	options := storage.GetOptions{ResourceVersion: pick(c.rng, "", "", "0", testenv.RV(c.recentRevision()))}
	c.do(correctness.Request{Op: correctness.OpGet, Key: c.anyKey(), Get: correctness.GetRequest{Options: options}}, "", requestTimeout)
}

// list takes each page from any replica.
func (c client) list() {
	q := c.anyScope()
	q.Limit = pick[int64](c.rng, 0, 0, 3, 6)
	switch c.rng.IntN(6) {
	case 0:
		q.RV, q.Limit = "0", 0 // the model has no paging at "0", where caches ignore the limit
	case 1:
		q.RV = testenv.RV(c.recentRevision())
		q.Match = pick(c.rng, "", metav1.ResourceVersionMatchNotOlderThan)
	case 2:
		q.RV, q.Match = testenv.RV(c.recentRevision()), metav1.ResourceVersionMatchExact
	}
	for {
		list, ok := c.do(listRequest(q), "", requestTimeout).Object.(*example.PodList)
		if !ok || list.Continue == "" || !rest(c.running, c.rng, requestPause) {
			return
		}
		q.RV, q.Match, q.Continue = "", "", list.Continue
	}
}

func listRequest(q testenv.Query) correctness.Request {
	return correctness.Request{Op: correctness.OpList, Key: keyOf(q), List: correctness.ListRequest{Options: storage.ListOptions{
		ResourceVersion: q.RV, ResourceVersionMatch: q.Match, Recursive: q.Name == "", Predicate: predicateOf(q),
	}}}
}

// do sends a request to any replica, and records it.
func (c client) do(request correctness.Request, stamp string, timeout time.Duration) correctness.Response {
	replica := pick(c.rng, c.replicas[:]...)
	if replica.profile.avoidsCompaction(request.Op) {
		c.compacting.RLock()
		defer c.compacting.RUnlock()
	}
	p := replica.process.Load()
	ctx, cancel := context.WithTimeout(asRequest(context.Background()), timeout)
	defer cancel()
	o := &operation{replica: p.name, request: request, stamp: stamp, call: now()}
	o.response = send(ctx, p, request)
	o.end = now()
	c.recordOperation(o)
	return o.response
}

func send(ctx context.Context, store storage.Interface, r correctness.Request) correctness.Response {
	out := testenv.NewPod()
	var err error
	switch r.Op {
	case correctness.OpCreate:
		err = store.Create(ctx, r.Key, r.Create.Object.DeepCopyObject(), out, 0)
	case correctness.OpUpdate:
		err = store.GuaranteedUpdate(ctx, r.Key, out, r.Update.IgnoreNotFound, r.Update.Preconditions, r.Update.UpdateFunc, nil)
	case correctness.OpDelete:
		err = store.Delete(ctx, r.Key, out, r.Delete.Preconditions, r.Delete.ValidateDeletion, nil, storage.DeleteOptions{})
	case correctness.OpGet:
		err = store.Get(ctx, r.Key, r.Get.Options, out)
	case correctness.OpList:
		out = testenv.NewPodList()
		err = store.GetList(ctx, r.Key, r.List.Options, out)
	}
	if err != nil {
		return correctness.Response{Err: err}
	}
	return correctness.Response{Object: out}
}
