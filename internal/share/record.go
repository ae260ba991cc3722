package share

import "sync/atomic"

// record has the outcomes that a resource's lists have had.
type record struct {
	shared, notPlain, audited, otherFormat atomic.Bool
}

func (r *record) note(o outcome) {
	switch o {
	case shared:
		r.shared.Store(true)
	case notPlain:
		r.notPlain.Store(true)
	case audited:
		r.audited.Store(true)
	case otherFormat:
		r.otherFormat.Store(true)
	}
}

// WhyNotShared says why no list is served from shared bytes, or nothing if some are. What one client
// asks for, such as a Table, cannot hide that others are served, nor a cause that is the server's.
func (r *Resource) WhyNotShared() string {
	switch {
	case r.Distrusted():
		return "shared bytes were found to differ from the encoder's"
	case r.lists.shared.Load():
		return ""
	case r.lists.audited.Load():
		return "the audit policy records the bodies of its responses"
	case r.lists.notPlain.Load():
		return "its registry declares its own List, or lies behind a handler of the server's own"
	case r.lists.otherFormat.Load():
		return "clients have asked only for tables, YAML, CBOR or indented JSON"
	}
	return "the cache has served no list with items yet"
}
