package share

// outcome says whether a request is served from shared bytes, or why not. It is a metric's label.
type outcome string

const (
	shared outcome = "shared"
	// distrusted is for a resource whose shared bytes were found wrong.
	distrusted outcome = "mismatch"
	// audited is for a request whose response body goes to the audit log.
	audited outcome = "audit"
	// otherFormat is for a Table, YAML, CBOR, indented JSON or a websocket.
	otherFormat outcome = "format"
	// notPlain is for a registry or a handler that could change what storage returns.
	notPlain outcome = "registry"
)

// facts is what the decision needs to know of a request that has reached a cache.
type facts struct {
	watch, websocket bool
	format           format
	auditsBody       bool
	plain            bool
	distrusted       bool
}

func decide(f facts) outcome {
	switch {
	case f.distrusted:
		return distrusted
	case !f.plain:
		return notPlain
	// Events are never indented, and never audited.
	case f.format.accept == "" || f.websocket || f.format.pretty && !f.watch:
		return otherFormat
	case f.auditsBody && !f.watch:
		return audited
	}
	return shared
}
