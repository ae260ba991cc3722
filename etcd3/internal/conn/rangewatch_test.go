package conn

import (
	"testing"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestFragmentsComeOutAsWholeRevisions(t *testing.T) {
	var a assembler
	add := func(more bool, revisions ...int64) (whole []int64) {
		var events []*mvccpb.Event
		for _, revision := range revisions {
			events = append(events, &mvccpb.Event{Kv: &mvccpb.KeyValue{ModRevision: revision}})
		}
		for _, event := range a.add(events, more) {
			whole = append(whole, event.Kv.ModRevision)
		}
		return whole
	}
	expect.Equal(t, "first", add(true, 1, 2, 3, 3), []int64{1, 2})
	expect.Equal(t, "second", add(true, 3, 3), nil)
	expect.Equal(t, "third", add(true, 3, 4), []int64{3, 3, 3, 3, 3})
	expect.Equal(t, "last", add(false, 5), []int64{4, 5})
	expect.Equal(t, "midway", a.midway(), false)
}
