package stream

import (
	"errors"
	"fmt"
	"hash/fnv"
	"strconv"
	"strings"
)

// cursor is how much of one resource a client has been sent. The zero value is "no whole snapshot".
//
// One revision can change many objects, and nothing marks the last of its events. So after an
// event the cursor counts those sent of its revision. Their order is the store's, the same on every replica.
type cursor struct {
	revision int64
	// events is 0 once the whole revision is known to have been sent.
	events int64
	// digest is that of the resource at the end of the revision, if known is set. A revision by itself may
	// be of another history: a store that was replaced, or a server that reads it differently.
	digest uint64
	known  bool
}

// lastComplete returns the last revision of which nothing is missing.
func (c cursor) lastComplete() int64 {
	if c.events > 0 {
		return c.revision - 1
	}
	return c.revision
}

// after returns the cursor that an event of the revision leads to.
func (c cursor) after(revision int64) cursor {
	if revision == c.revision {
		return cursor{revision: revision, events: c.events + 1}
	}
	return cursor{revision: revision, events: 1}
}

// fingerprint tells lists of targets apart, so that an id cannot resume the wrong ones by mistake.
func fingerprint(targets []*target) string {
	hash := fnv.New32a()
	for _, t := range targets {
		_, _ = fmt.Fprintf(hash, "%q%q%q", t.info.Path, t.info.LabelSelector, t.info.FieldSelector)
	}
	return strconv.FormatUint(uint64(hash.Sum32()), 36)
}

// appendID writes an event id: the fingerprint, then ".REVISION[-EVENTS][~DIGEST]" for each target.
func appendID(b []byte, fingerprint string, cursors []cursor) []byte {
	b = append(b, fingerprint...)
	for _, p := range cursors {
		b = strconv.AppendInt(append(b, '.'), p.revision, 10)
		if p.events > 0 {
			b = strconv.AppendInt(append(b, '-'), p.events, 10)
		}
		if p.known {
			b = strconv.AppendUint(append(b, '~'), p.digest, 36)
		}
	}
	return b
}

func parseID(id, fingerprint string, targets int) ([]cursor, error) {
	parts := strings.SplitN(id, ".", targets+2)
	if len(parts) != targets+1 || parts[0] != fingerprint {
		return nil, errors.New("it is not from a stream of these resources and selectors, in this order")
	}
	cursors := make([]cursor, targets)
	for i, part := range parts[1:] {
		position, digest, known := strings.Cut(part, "~")
		revision, events, partial := strings.Cut(position, "-")
		p := &cursors[i]
		var ok bool
		if p.revision, ok = parseCount(revision); ok && partial {
			// Revision 1 has no events, and a watch from 0 would not be a resumption.
			p.events, ok = parseCount(events)
			ok = ok && p.events > 0 && p.revision > 1
		}
		if ok && known {
			var err error
			p.digest, err = strconv.ParseUint(digest, 36, 64)
			ok, p.known = err == nil && p.revision > 0, true
		}
		if !ok {
			return nil, fmt.Errorf("%.40q is not a position", part)
		}
	}
	return cursors, nil
}

func parseResourceVersion(text string) (int64, error) {
	revision, ok := parseCount(text)
	if !ok && text != "" {
		return 0, fmt.Errorf("invalid resourceVersion %.40q", text)
	}
	return revision, nil
}

func parseCount(text string) (int64, bool) {
	n, err := strconv.ParseUint(text, 10, 63)
	return int64(n), err == nil
}
