package clients

import (
	"context"
	"hash/maphash"
	"sync/atomic"
	"time"

	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/klog/v2"
)

// linesPerMinute bounds a RefusalLog over all users.
const linesPerMinute = 128

// RefusalLog logs a user's first refusal of each minute.
//
// Each minute deals the users anew to a fixed number of slots, and a slot is good for one line. A
// user who is refused all the time thus uses up one slot, and keeps nobody out of the log for long.
type RefusalLog struct {
	clock clock
	seed  maphash.Seed
	// slots has the minute in which each was last taken.
	slots [linesPerMinute]atomic.Int64
}

// NewRefusalLog returns a log that writes to the logger of each request's context.
func NewRefusalLog() *RefusalLog {
	return &RefusalLog{clock: clock{time.Now()}, seed: maphash.MakeSeed()}
}

// Note is told of each refusal. It names the user, and the user agent if the request passed a
// Table's filter. Of a caller with neither, such as code in the process, it says nothing.
func (l *RefusalLog) Note(ctx context.Context, resource string, refusal error) {
	user, named := request.UserFrom(ctx)
	v, filtered := ctx.Value(visitKey{}).(*visit)
	if !named && !filtered {
		return
	}
	var name string
	if named {
		name = cut(user.GetName())
	}
	if !l.takeSlot(name) {
		return
	}
	logger := klog.FromContext(ctx).WithName("crowsnest").WithValues("resource", resource, "user", Printable(name))
	if filtered {
		logger = logger.WithValues("userAgent", Printable(v.useKey.name))
	}
	logger.Info("Refused a request with 429; the user's other refusals of this minute are not logged", "cause", Printable(refusal.Error()))
}

func (l *RefusalLog) takeSlot(user string) bool {
	type deal struct {
		user   string
		minute int64
	}
	minute := l.clock.minute()
	return l.slots[maphash.Comparable(l.seed, deal{user, minute})%linesPerMinute].Swap(minute) != minute
}
