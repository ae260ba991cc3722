package informer

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"testing"

	"github.com/crowsnest/crowsnest/cacher/internal/reflector"
	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestAHandlerThatIsFarBehindSkipsStates(t *testing.T) {
	const keys, limit = 10, 50
	random, q := rand.New(rand.NewPCG(1, 2)), queue{limit: limit * notificationBytes}
	stored, told, synced, calls := map[string]item{}, map[string]item{}, 0, 0
	deliver := func() (more bool) {
		n, more := q.pop()
		switch {
		case !more:
		case n.Key == "":
			synced++
		case n.Old != told[n.Key]:
			t.Fatalf("the old state of %s is not the one that was last told", n.Key)
		case n.New.exists():
			told[n.Key] = n.New
		case !n.Old.exists():
			t.Fatalf("%s has neither state", n.Key)
		default:
			delete(told, n.Key)
		}
		calls++
		return more
	}
	for i := range 5000 {
		n := notification{Change: reflector.Change[item]{Key: fmt.Sprint(random.IntN(keys))}}
		if n.Old = stored[n.Key]; n.Old.exists() && random.IntN(3) == 0 {
			n.deletedAt = int64(i)
			delete(stored, n.Key)
		} else {
			n.New = item{added: new(any)}
			stored[n.Key] = n.New
		}
		if q.push(n); i == 100 {
			q.push(notification{})
		}
		expect.AtMost(t, "the queue's length", len(q.pending), limit)
		if random.IntN(20) == 0 {
			deliver()
		}
	}
	for deliver() {
	}
	expect.Equal(t, "the handler knows the store, and has synced", []any{maps.Equal(told, stored), synced}, []any{true, 1})
	expect.AtMost(t, "the calls", calls, 500)
}
