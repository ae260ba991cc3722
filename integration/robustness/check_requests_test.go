package robustness

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"time"

	"github.com/anishathalye/porcupine"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/testing/correctness"
	"k8s.io/utils/ptr"

	"github.com/crowsnest/crowsnest/integration/testenv"
)

// searchTimeout bounds porcupine, which needs well under a second unless there is no order to find.
const searchTimeout = 2 * time.Minute

// step is porcupine's input: a request to a replica, or a revision that the test wrote directly.
// Upstream's model has no request that changes several keys, so there it takes etcd's state.
type step struct {
	operation *operation
	direct    *revision
}

func (s step) apply(state *correctness.Model) (bool, *correctness.Model) {
	if s.direct != nil {
		return s.direct.state.ResourceVersion == state.ResourceVersion+1, s.direct.state
	}
	ok, next, _ := state.Step(s.operation.request, s.operation.response)
	return ok, next
}

func (s step) String() string {
	if s.direct != nil {
		return fmt.Sprintf("the direct write of revision %d", s.direct.number)
	}
	return s.operation.String()
}

// checkLinearizableReads demands one order of all reads and writes, on both replicas, that agrees
// with real time and with upstream's model; and that a watch-list starts no earlier than it should.
func checkLinearizableReads(h *history) error {
	for _, s := range h.streams {
		if i := slices.IndexFunc(s.events, testenv.Event.EndsInitialEvents); i >= 0 && s.query.RV == "" {
			if start := testenv.Revision(s.events[i].Pod); start < s.floor {
				return fmt.Errorf("%v starts at revision %d, though etcd had reached %d", s, start, s.floor)
			}
		}
	}
	steps, err := h.steps()
	if err != nil {
		return err
	}
	model := porcupine.Model{
		Init:  func() any { return h.ledger.at(h.start).state },
		Step:  func(state, input, _ any) (bool, any) { return input.(step).apply(state.(*correctness.Model)) },
		Equal: func(a, b any) bool { return a == b || a.(*correctness.Model).Equal(b.(*correctness.Model)) },
	}
	switch result, info := porcupine.CheckOperationsVerbose(model, steps, searchTimeout); result {
	case porcupine.Ok:
		return nil
	case porcupine.Illegal:
		return fmt.Errorf("%d operations are not linearizable; the longest order cannot go on with %v", len(steps), firstLeftOut(steps, info))
	default:
		return fmt.Errorf("found no order for %d operations in %v", len(steps), searchTimeout)
	}
}

// firstLeftOut returns the step that ended first among those that the search could not place.
func firstLeftOut(steps []porcupine.Operation, info porcupine.LinearizationInfo) step {
	var longest []int
	for _, order := range info.PartialLinearizations()[0] {
		if len(order) > len(longest) {
			longest = order
		}
	}
	first := -1
	for i, s := range steps {
		if !slices.Contains(longest, i) && (first < 0 || s.Return < steps[first].Return) {
			first = i
		}
	}
	return steps[first].Input.(step)
}

// steps settles each write of unknown outcome by the ledger: it happened if it explains a revision
// that no answered write does, and then it ended by the time that revision was seen.
func (h *history) steps() ([]porcupine.Operation, error) {
	var steps []porcupine.Operation
	add := func(o *operation) {
		steps = append(steps, porcupine.Operation{Input: step{operation: o}, Call: o.call, Return: o.end})
	}
	answered := map[int64]bool{}
	for _, o := range h.operations {
		if h.compactedAway(o) {
			continue
		}
		add(o)
		if pod := o.written(); pod != nil {
			answered[testenv.Revision(pod)] = true
		}
	}
	unknown := slices.SortedFunc(slices.Values(h.unknown), func(a, b *operation) int { return cmp.Compare(a.call, b.call) })
	for _, r := range h.ledger.after(h.start) {
		if r.direct {
			steps = append(steps, porcupine.Operation{Input: step{direct: r}, Call: r.sentAt, Return: r.seenAt})
		}
		if r.direct || answered[r.number] {
			continue
		}
		i := slices.IndexFunc(unknown, r.mayComeFrom)
		if i < 0 {
			return nil, fmt.Errorf("no write explains revision %d", r.number)
		}
		settled := *unknown[i]
		settled.response, settled.end = correctness.Response{Object: r.answer()}, r.seenAt
		add(&settled)
		unknown = slices.Delete(unknown, i, i+1)
	}
	return steps, nil
}

// compactedAway reports whether a list was rightly refused for a compaction. The model is kept
// ignorant of those, since each replica and each member learns of one at its own moment.
func (h *history) compactedAway(o *operation) bool {
	if o.request.Op != correctness.OpList || !apierrors.IsResourceExpired(o.response.Err) {
		return false
	}
	mode, revision := listMode(o)
	return mode == correctness.ConsistencyExact && revision < h.compacted
}

func listMode(o *operation) (correctness.ReadConsistency, int64) {
	// The test sends only valid options.
	mode, revision, _, _ := correctness.ListReadConsistency("", storage.APIObjectVersioner{}, o.request.List.Options)
	return mode, int64(revision)
}

// written returns the answer to a write that made a revision, or nil.
func (o *operation) written() *example.Pod {
	pod, _ := o.response.Object.(*example.Pod)
	if pod == nil || o.isRead() || o.request.Op != correctness.OpDelete && pod.Annotations[stampAnnotation] != o.stamp {
		return nil
	}
	return pod
}

func (r *revision) mayComeFrom(o *operation) bool {
	if len(r.changes) != 1 || r.changes[0].key != o.request.Key || o.call > r.seenAt {
		return false
	}
	c := r.changes[0]
	if c.after != nil {
		return c.after.Annotations[stampAnnotation] == o.stamp
	}
	return o.request.Op == correctness.OpDelete && o.request.Delete.Preconditions.Check(c.key, c.before) == nil
}

// answer is what the write that made a revision of one change should return.
func (r *revision) answer() *example.Pod {
	if c := r.changes[0]; c.after == nil {
		return stamped(c.before, r.number)
	}
	return r.changes[0].after
}

// showsOneRevision compares a read in any mode with etcd's content at the revision that it names.
func (h *history) showsOneRevision(o *operation) error {
	number, ok := o.shownRevision()
	if !ok {
		return nil
	}
	if _, isPod := o.response.Object.(*example.Pod); isPod {
		number = max(number, h.ledger[0].number) // it may have been written long ago
	}
	r := h.ledger.at(number)
	if r == nil {
		return fmt.Errorf("revision %d is not one of etcd's recent ones", number)
	}
	// The model judges the content of consistent reads, and a replay that of the others.
	replay, err := correctness.NewReplay(r.state, []correctness.Operation{{Request: o.request, Response: o.response}})
	if err != nil {
		return fmt.Errorf("not the answer at revision %d: got %s, and etcd had %s", number, describe(o.response), describeState(r.state))
	}
	return replay.Validate(o.request, o.response)
}

// describe shows all that the model judges of a list. Its own error has only a pointer.
func describe(response correctness.Response) string {
	list, ok := response.Object.(*example.PodList)
	if !ok {
		return fmt.Sprintf("%+v", response)
	}
	var versions []string
	for i := range list.Items {
		versions = append(versions, versionOf(&list.Items[i]))
	}
	return fmt.Sprintf("%v with %d remaining and the token %q", versions, ptr.Deref(list.RemainingItemCount, 0), list.Continue)
}

func describeState(state *correctness.Model) []string {
	var versions []string
	for _, key := range slices.Sorted(maps.Keys(state.Items)) {
		versions = append(versions, versionOf(state.Items[key].(*example.Pod)))
	}
	return versions
}

func versionOf(pod *example.Pod) string { return testenv.ID(pod) + "@" + pod.ResourceVersion }

// shownRevision returns the first revision at which a read's answer can have been right.
func (o *operation) shownRevision() (int64, bool) {
	if list, ok := o.response.Object.(*example.PodList); ok {
		return testenv.Revision(list), true
	}
	if o.request.Op != correctness.OpGet {
		return 0, false
	}
	if missing, ok := errors.AsType[*storage.StorageError](o.response.Err); ok && storage.IsNotFound(missing) {
		return missing.ResourceVersion, true
	}
	pod, ok := o.response.Object.(*example.Pod)
	if !ok {
		return 0, false
	}
	requested, _ := storage.APIObjectVersioner{}.ParseResourceVersion(o.request.Get.Options.ResourceVersion)
	return max(int64(requested), testenv.Revision(pod)), true
}

// checkSameData demands that etcd holds what was written, in upstream's encoding and with no other
// key, and that both replicas list exactly that in the end.
func checkSameData(h *history) error {
	for _, r := range h.ledger.after(h.start) {
		if len(r.strayKeys) > 0 {
			return fmt.Errorf("revision %d wrote %q", r.number, r.strayKeys)
		}
		for _, c := range r.changes {
			if c.after == nil {
				continue
			}
			bare := c.after.DeepCopy()
			bare.ResourceVersion = ""
			if want := runtime.EncodeOrDie(testenv.ProtobufCodec, bare); !bytes.Equal(c.stored, []byte(want)) {
				return fmt.Errorf("revision %d stored %s as %q, want %q", r.number, c.key, c.stored, want)
			}
		}
	}
	for _, o := range h.operations {
		pod := o.written()
		if pod == nil {
			continue
		}
		if r := h.ledger.at(testenv.Revision(pod)); r == nil || !r.mayComeFrom(o) || !reflect.DeepEqual(r.answer(), pod) {
			return fmt.Errorf("etcd does not have the result of %v", o)
		}
	}
	for i, list := range h.final {
		o := &operation{request: listRequest(testenv.Query{}), response: correctness.Response{Object: list}}
		if err := h.showsOneRevision(o); err != nil {
			return fmt.Errorf("the last list of replica %d: %w", i, err)
		}
	}
	return nil
}
