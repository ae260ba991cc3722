package robustness

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/testing/correctness"

	"github.com/crowsnest/crowsnest/integration/testenv"
)

const (
	etcdPrefix     = "/registry"
	resourcePrefix = "/pods/"
	// upgradedResource is written by a fault, and is no concern of the checkers.
	upgradedResource = "upgraded"
	// directKey is part of every write that the test makes past the replicas. Its value is the
	// time at which that write was sent.
	directKey = "direct"
)

var processStart = time.Now()

// now is the clock of ledgers and histories, in nanoseconds.
func now() int64 { return int64(time.Since(processStart)) }

// change is what one revision did to one Pod.
type change struct {
	key           string
	before, after *example.Pod // nil if absent
	stored        []byte       // after, as etcd holds it
}

// revision is one of etcd's. It never changes once it is in a ledger.
type revision struct {
	number  int64
	changes []change
	state   *correctness.Model
	// strayKeys are neither Pods nor the test's own.
	strayKeys []string
	// direct marks a write that the test sent past the replicas, at sentAt.
	direct bool
	sentAt int64
	// seenAt is a time by which etcd had committed the revision.
	seenAt int64
}

// ledger is a run of etcd's revisions without a gap.
type ledger []*revision

func newLedger() ledger {
	return ledger{{number: 1, state: correctness.NewEmptyModel(etcdPrefix, testenv.NewPod, testenv.NewPodList, storage.APIObjectVersioner{})}}
}

func (l ledger) last() *revision { return l[len(l)-1] }

// at returns nil for a revision outside the ledger.
func (l ledger) at(number int64) *revision {
	if number < l[0].number || number > l.last().number {
		return nil
	}
	return l[number-l[0].number]
}

// after returns the revisions that follow one of the ledger's.
func (l ledger) after(number int64) ledger { return l[number-l[0].number+1:] }

// put is a key and its new value, or nil for a deletion.
type put struct {
	key   string
	value []byte
}

// extend adds the next revision.
func (l ledger) extend(seenAt int64, puts ...put) (ledger, error) {
	state := *l.last().state
	state.Items = maps.Clone(state.Items)
	state.ResourceVersion++
	r := &revision{number: l.last().number + 1, state: &state, seenAt: seenAt}
	for _, p := range puts {
		var err error
		switch {
		case p.key == directKey:
			r.direct = true
			r.sentAt, err = strconv.ParseInt(string(p.value), 10, 64)
		case strings.HasPrefix(p.key, etcdPrefix+resourcePrefix):
			err = r.apply(strings.TrimPrefix(p.key, etcdPrefix), p.value)
		case p.key != testenv.CompactKey && !strings.HasPrefix(p.key, etcdPrefix+"/"+upgradedResource+"/"):
			r.strayKeys = append(r.strayKeys, p.key)
		}
		if err != nil {
			return l, fmt.Errorf("%s at revision %d: %w", p.key, r.number, err)
		}
	}
	return append(l, r), nil
}

func (r *revision) apply(key string, value []byte) error {
	c := change{key: key, stored: value}
	c.before, _ = r.state.Items[key].(*example.Pod)
	delete(r.state.Items, key)
	if value != nil {
		c.after = &example.Pod{}
		if err := runtime.DecodeInto(testenv.ProtobufCodec, value, c.after); err != nil {
			return err
		}
		c.after.ResourceVersion = testenv.RV(r.number)
		r.state.Items[key] = c.after
	}
	r.changes = append(r.changes, c)
	return nil
}

// stamped returns a copy of the Pod at another revision, as a deletion reports it.
func stamped(pod *example.Pod, revision int64) *example.Pod {
	pod = pod.DeepCopy()
	pod.ResourceVersion = testenv.RV(revision)
	return pod
}

// witness keeps a ledger of a new cluster, through a watch that shares nothing with the replicas.
type witness struct {
	mu     sync.Mutex
	ledger ledger
	// announced has what directKey would hold, for each direct put that could not include it.
	announced map[keyValue]string
}

type keyValue struct{ key, value string }

// announce marks every such put as one that the test sent. kine writes one key to a revision.
func (w *witness) announce(key, value, sentAt string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.announced[keyValue{key, value}] = sentAt
}

func startWitness(t *testing.T, client *clientv3.Client) *witness {
	w := &witness{ledger: newLedger(), announced: map[keyValue]string{}}
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		for response := range client.Watch(ctx, "", clientv3.WithPrefix(), clientv3.WithRev(2)) {
			if err := w.record(response); err != nil && ctx.Err() == nil {
				t.Errorf("the watch on etcd itself failed: %v", err)
				return
			}
		}
	})
	t.Cleanup(func() {
		cancel()
		running.Wait()
	})
	return w
}

func (w *witness) record(response clientv3.WatchResponse) (err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for events := response.Events; len(events) > 0; {
		next := w.ledger.last().number + 1
		var puts []put
		for ; len(events) > 0 && events[0].Kv.ModRevision == next; events = events[1:] {
			puts = append(puts, put{string(events[0].Kv.Key), events[0].Kv.Value})
		}
		if len(puts) == 0 {
			return fmt.Errorf("got revision %d, want %d", events[0].Kv.ModRevision, next)
		}
		if sentAt, direct := w.announced[keyValue{puts[0].key, string(puts[0].value)}]; direct {
			puts = append(puts, put{directKey, []byte(sentAt)})
		}
		if w.ledger, err = w.ledger.extend(now(), puts...); err != nil {
			return err
		}
	}
	return response.Err()
}

func (w *witness) read() ledger {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clip(w.ledger)
}

func (w *witness) forgetBefore(number int64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.ledger = slices.Clone(w.ledger[number-w.ledger[0].number:])
}
