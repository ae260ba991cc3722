package watchcache

import (
	"context"
	"iter"

	"k8s.io/apimachinery/pkg/watch"

	"github.com/crowsnest/crowsnest/internal/ready"
	"github.com/crowsnest/crowsnest/internal/telemetry"
)

// sendInitial sends an ADDED event for each entry, unless sender does.
func (w *Watcher) sendInitial(ctx context.Context, entries iter.Seq[*Entry], sender InitialSender) error {
	if sender == nil {
		sender = w.sendEach
	}
	w.backlog.initial = true
	defer func() { w.backlog.initial = false }()
	sent, err := sender(ctx, entries, func(event watch.Event) error {
		weight := int64(maxLight + 1) // Another sender's event stands for many entries.
		if o, single := event.Object.(*eventObject); single {
			weight = o.entry.weight()
		}
		return w.sendWeighing(ctx, event, weight)
	})
	w.dispatcher.metrics.InitialEvents.Add(float64(sent))
	return err
}

// draining yields each entry once, and lets go of it.
func draining(entries []*Entry) iter.Seq[*Entry] {
	return func(yield func(*Entry) bool) {
		for i, e := range entries {
			if entries[i] = nil; !yield(e) {
				return
			}
		}
	}
}

// sendEach is the usual InitialSender. The frames of a whole collection would outweigh its entries
// several times, so those of neighbours are made together and kept compressed.
func (w *Watcher) sendEach(_ context.Context, entries iter.Seq[*Entry], send func(watch.Event) error) (sent int, err error) {
	for group := range ready.Groups(Shareables(entries), (*frameMeter)(w.dispatcher.metrics)) {
		for i, o := range group.Objects() {
			e := (*Entry)(o.(*shareable))
			if err := send(watch.Event{Type: watch.Added, Object: &eventObject{entry: e, voided: w.voided, group: group, place: i}}); err != nil {
				return sent, err
			}
			sent++
		}
	}
	return sent, nil
}

// frameMeter counts the frames of groups as those of single entries are.
type frameMeter telemetry.Resource

func (m *frameMeter) Looked(found, encoded int) {
	m.FrameHits.Add(float64(found))
	m.FrameMisses.Add(float64(encoded))
}
