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
// One etcd revision can change many objects, and nothing marks the last of its events. So after an
// event the cursor counts those sent of its revision. Their order is etcd's, the same on every replica.
type cursor struct {
	revision int64
	// events is 0 once the whole revision is known to have been sent.
	events int64
}

// whole returns the last revision of which nothing is missing.
func (p cursor) whole() int64 {
	if p.events > 0 {
		return p.revision - 1
	}
	return p.revision
}

// after returns the cursor that an event of the revision leads to.
func (p cursor) after(revision int64) cursor {
	if revision == p.revision {
		return cursor{revision, p.events + 1}
	}
	return cursor{revision, 1}
}

// fingerprint tells lists of targets apart, so that an id cannot resume the wrong ones by mistake.
func fingerprint(targets []*target) string {
	hash := fnv.New32a()
	for _, t := range targets {
		_, _ = fmt.Fprintf(hash, "%q%q%q", t.info.Path, t.info.LabelSelector, t.info.FieldSelector)
	}
	return strconv.FormatUint(uint64(hash.Sum32()), 36)
}

// appendID writes an event id: the fingerprint, then ".REVISION" or ".REVISION-EVENTS" for each target.
func appendID(b []byte, fingerprint string, cursors []cursor) []byte {
	b = append(b, fingerprint...)
	for _, p := range cursors {
		b = strconv.AppendInt(append(b, '.'), p.revision, 10)
		if p.events > 0 {
			b = strconv.AppendInt(append(b, '-'), p.events, 10)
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
		revision, events, partial := strings.Cut(part, "-")
		p := &cursors[i]
		var ok bool
		if p.revision, ok = parseCount(revision); ok && partial {
			// Revision 1 has no events, and a watch from 0 would not be a resumption.
			p.events, ok = parseCount(events)
			ok = ok && p.events > 0 && p.revision > 1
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
