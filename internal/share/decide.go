package share

import "github.com/crowsnest/crowsnest/internal/upstream"

// outcome says whether a request is served from shared bytes, or why not.
type outcome int

const (
	shared outcome = iota
	// stopped is for a resource whose shared bytes were found wrong.
	stopped
	// audited is for a request whose response body goes to the audit log.
	audited
	// otherFormat is for a Table, YAML, CBOR, indented JSON or a websocket. A list of these is cut into batches all the same.
	otherFormat
	// notPlain is for a registry or a handler that could change what storage returns.
	notPlain
	// repeated is for a list that was taken, and had to start over on the ordinary path. It counts a second time.
	repeated
)

// String is the label in metrics.
func (o outcome) String() string {
	return [...]string{"shared", "mismatch", "audit", "format", "registry", "repeated"}[o]
}

// facts is what the decision needs to know of a request that has reached a cache.
type facts struct {
	watch, websocket bool
	format           upstream.Format
	auditsBody       bool
	plain            bool
	stopped          bool
}

func decide(f facts) outcome {
	switch {
	case f.stopped:
		return stopped
	case !f.plain:
		return notPlain
	// Events are never audited, and never indented.
	case f.auditsBody && !f.watch:
		return audited
	case f.format.Accept == "" || f.websocket || f.format.Pretty && !f.watch:
		return otherFormat
	}
	return shared
}
