package dropin

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/fxamacker/cbor/v2"
	"golang.org/x/net/websocket"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// stream is an open watch.
type stream struct {
	head head
	// frame returns the next event's bytes.
	frame func() ([]byte, error)
	close func()
}

// event is one frame of a watch.
type event struct {
	Type watch.EventType
	// Text is the whole frame, as comparableText gives it.
	Text string

	meta metav1.ObjectMeta
}

// watch opens a watch, which is cut off if it is still open after twice testenv.Timeout.
func (s *server) watch(t *testing.T, r request) *stream {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 2*testenv.Timeout)
	t.Cleanup(cancel)
	if r.websocket {
		conn := s.dialWebsocket(ctx, t, r)
		context.AfterFunc(ctx, func() { _ = conn.Close() })
		return &stream{head: head{Code: http.StatusSwitchingProtocols, ContentType: r.accept}, close: cancel, frame: func() (frame []byte, err error) {
			err = websocket.Message.Receive(conn, &frame)
			return frame, err
		}}
	}
	h, body, err := s.send(ctx, r)
	expect.NoError(t, err)
	if h.Code != http.StatusOK {
		text, _ := io.ReadAll(body)
		t.Fatalf("%v: %d %s", r, h.Code, text)
	}
	context.AfterFunc(ctx, func() { _ = body.Close() })
	return &stream{head: h, frame: framesOf(h.ContentType, body), close: cancel}
}

func (s *server) dialWebsocket(ctx context.Context, t *testing.T, r request) *websocket.Conn {
	t.Helper()
	config, err := websocket.NewConfig(strings.Replace(s.config.Host, "https", "wss", 1)+r.path, s.config.Host)
	expect.NoError(t, err)
	config.TlsConfig, err = rest.TLSConfigFor(s.config)
	expect.NoError(t, err)
	config.Header.Set("Accept", r.accept)
	conn, err := config.DialContext(ctx)
	expect.NoError(t, err)
	return conn
}

func framesOf(contentType string, body io.Reader) func() ([]byte, error) {
	switch {
	case strings.HasPrefix(contentType, runtime.ContentTypeProtobuf):
		return func() ([]byte, error) {
			var length uint32
			if err := binary.Read(body, binary.BigEndian, &length); err != nil {
				return nil, err
			}
			frame := make([]byte, length)
			_, err := io.ReadFull(body, frame)
			return frame, err
		}
	case strings.HasPrefix(contentType, runtime.ContentTypeCBOR):
		decoder := cbor.NewDecoder(body)
		return func() ([]byte, error) {
			var frame cbor.RawMessage
			err := decoder.Decode(&frame)
			return frame, err
		}
	default:
		decoder := json.NewDecoder(body)
		return func() ([]byte, error) {
			var frame json.RawMessage
			err := decoder.Decode(&frame)
			return frame, err
		}
	}
}

// read returns the next event, but no bookmark whose moment the server chose.
func (s *stream) read() (event, error) {
	for {
		frame, err := s.frame()
		if err != nil {
			return event{}, err
		}
		e, err := parseEvent(s.head.ContentType, frame)
		if err != nil || e.Type != watch.Bookmark || strings.Contains(e.Text, metav1.InitialEventsAnnotationKey) {
			return e, err
		}
	}
}

func (s *stream) next(t *testing.T) event {
	t.Helper()
	e, err := s.read()
	expect.NoError(t, err)
	return e
}

// expect reads events that are described as "ADDED name".
func (s *stream) expect(t *testing.T, want ...string) (events []event) {
	t.Helper()
	for _, want := range want {
		e := s.next(t)
		if got := strings.TrimSpace(fmt.Sprintf("%s %s", e.Type, e.meta.Name)); got != want {
			t.Fatalf("got %.500s, want %s", e.Text, want)
		}
		events = append(events, e)
	}
	return events
}

func (s *stream) expectEnd(t *testing.T) {
	t.Helper()
	if e, err := s.read(); err != io.EOF {
		t.Fatalf("got %q and error %v, want a clean end", e.Text, err)
	}
}

func parseEvent(contentType string, frame []byte) (event, error) {
	text, err := comparableText(contentType, frame)
	if err != nil {
		return event{}, err
	}
	if !strings.HasPrefix(contentType, runtime.ContentTypeProtobuf) {
		var parsed struct {
			Type   watch.EventType
			Object struct{ Metadata metav1.ObjectMeta }
		}
		err := json.Unmarshal([]byte(text), &parsed)
		return event{parsed.Type, text, parsed.Object.Metadata}, err
	}
	var (
		outer    metav1.WatchEvent
		envelope runtime.Unknown
		object   metav1.PartialObjectMetadata
	)
	if err := outer.Unmarshal(frame); err != nil {
		return event{}, err
	}
	if err := envelope.Unmarshal(bytes.TrimPrefix(outer.Object.Raw, []byte("k8s\x00"))); err != nil {
		return event{}, err
	}
	err = object.Unmarshal(envelope.Raw)
	return event{watch.EventType(outer.Type), text, object.ObjectMeta}, err
}

// objectOf decodes the object of a JSON event.
func objectOf[T any](t *testing.T, e event) T {
	t.Helper()
	return decode[struct{ Object T }](t, e.Text).Object
}
