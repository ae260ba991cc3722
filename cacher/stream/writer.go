package stream

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/endpoints/handlers/responsewriters"
	"k8s.io/klog/v2"
)

const (
	synced watch.EventType = "SYNCED"
	reset  watch.EventType = "RESET"
	// cursorOnly only moves the cursor, for the ids of later events.
	cursorOnly watch.EventType = ""

	// writeBytes is how much is gathered for one write while more events are waiting.
	writeBytes = 32 << 10
	// preamble sets the browser's delay before it reconnects, in milliseconds.
	preamble  = "retry: 1000\n\n"
	heartbeat = ": heartbeat\n\n"
)

// event is what a forwarder hands to the writer.
type event struct {
	index  int
	kind   watch.EventType
	object runtime.Object // nil for a marker
	// cursor is the client's once it has the event.
	cursor cursor
}

// writer puts the events of all targets into the wire format. It alone knows what has been
// sent, so it makes the ids.
type writer struct {
	out     io.Writer
	targets []*target
	// names has the JSON members that name each target.
	names       []string
	fingerprint string
	cursors     []cursor

	pending, object bytes.Buffer
}

func newWriter(out io.Writer, targets []*target) *writer {
	w := &writer{out: out, targets: targets, fingerprint: fingerprint(targets)}
	for i, t := range targets {
		path, _ := json.Marshal(t.info.Path) // Any string can be marshaled.
		w.names = append(w.names, fmt.Sprintf(`"resource":%s,"index":%d`, path, i))
		w.cursors = append(w.cursors, t.start)
	}
	return w
}

// run returns nil when ctx ends.
func (w *writer) run(ctx context.Context, events <-chan event, interval time.Duration) error {
	w.pending.WriteString(preamble)
	quiet := time.NewTimer(interval)
	defer quiet.Stop()
	for {
		if len(events) == 0 || w.pending.Len() >= writeBytes {
			if err := w.flush(); err != nil {
				return err
			}
			quiet.Reset(interval)
		}
		select {
		case <-ctx.Done():
			return w.flush()
		case <-quiet.C:
			w.pending.WriteString(heartbeat)
		case e := <-events:
			if err := w.add(e); err != nil {
				klog.FromContext(ctx).Error(err, "Cannot encode an object for a stream", "resource", w.targets[e.index].info.Path)
				// The stream must not get past the event, so it ends as a normal watch would.
				_ = w.add(event{index: e.index, kind: watch.Error, object: responsewriters.ErrorToAPIStatus(err), cursor: w.cursors[e.index]})
				return w.flush()
			}
		}
	}
}

// add appends the event to what is pending, or changes nothing.
func (w *writer) add(e event) (err error) {
	w.object.Reset()
	switch {
	case e.kind == cursorOnly:
		w.cursors[e.index] = e.cursor
		return nil
	case e.kind == watch.Error:
		err = json.NewEncoder(&w.object).Encode(e.object)
	case e.object != nil:
		err = w.targets[e.index].resource.encoder.Encode(e.object, &w.object)
	}
	if err != nil {
		return err
	}
	w.cursors[e.index] = e.cursor
	b := append(w.pending.AvailableBuffer(), "id: "...)
	b = appendID(b, w.fingerprint, w.cursors)
	b = fmt.Appendf(b, "\ndata: {\"type\":%q,%s", e.kind, w.names[e.index])
	switch {
	case e.object != nil:
		b = appendOneLine(append(b, `,"object":`...), w.object.Bytes())
	case e.kind != reset:
		b = fmt.Appendf(b, `,"resourceVersion":"%d"`, e.cursor.revision)
	}
	w.pending.Write(append(b, "}\n\n"...))
	return nil
}

// appendOneLine leaves out the line breaks, which would end the event's data. In JSON they can
// only be white space between tokens.
func appendOneLine(b, encoded []byte) []byte {
	for line := range bytes.SplitSeq(encoded, []byte("\n")) {
		for part := range bytes.SplitSeq(line, []byte("\r")) {
			b = append(b, part...)
		}
	}
	return b
}

func (w *writer) flush() error {
	_, err := w.pending.WriteTo(w.out)
	// One huge object must not leave its size behind on a stream that lasts an hour.
	for _, buffer := range []*bytes.Buffer{&w.pending, &w.object} {
		if buffer.Cap() > 4*writeBytes {
			*buffer = bytes.Buffer{}
		}
	}
	return err
}
