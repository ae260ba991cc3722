package watchcache

import (
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"
	"k8s.io/apimachinery/pkg/sharding"
	"k8s.io/apiserver/pkg/storage"
)

const (
	// maxTermValues bounds the values of an "in" requirement that is used for indexing.
	maxTermValues = 32
	// bytesPerWeight is how much of a field's value takes as long to compare as a requirement to check.
	bytesPerWeight = 1024
)

// maxTermBytes bounds a field requirement that is used for indexing, and the key of a watch. Both
// are handled under the dispatcher's lock. Labels are short anyway.
const maxTermBytes = 4 << 10

type attributeKind uint8

const (
	// noAttribute is that of noTerm.
	noAttribute attributeKind = iota
	labelAttribute
	fieldAttribute
)

// attribute is something about an entry that can be looked up by value.
type attribute struct {
	kind attributeKind
	name string
}

// of returns the value of a label or field, or false if there is none or e is nil. A missing
// field counts as empty, as it does to selectors.
func (a attribute) of(e *Entry) (string, bool) {
	switch {
	case e == nil:
		return "", false
	case a.kind == labelAttribute:
		return e.labels().Lookup(a.name)
	}
	return e.fields().Get(a.name), true
}

func (a attribute) clone() attribute { return attribute{a.kind, strings.Clone(a.name)} }

// term says that every match has one of these values. It narrows the search; the whole
// selector still decides.
type term struct {
	attribute
	values []string
}

func (t term) holdsFor(e *Entry) bool {
	value, ok := t.of(e)
	return ok && slices.Contains(t.values, value)
}

// Selector says which entries a request is about.
type Selector struct {
	// The key range is [start, end). start is a prefix if recursive, and otherwise the only key.
	start, end string
	recursive  bool
	// Each of these is nil if it lets everything through.
	label labels.Selector
	field fields.Selector
	shard sharding.Selector
	// terms has at most one for each attribute.
	terms []term
	// weight is roughly the work of one match, in requirements.
	weight int
}

// NewSelector selects the key, or if recursive all keys under it, filtered by the predicate's
// label, field and shard selectors. A recursive key ends with a slash.
func NewSelector(key string, recursive bool, predicate storage.SelectionPredicate) (*Selector, error) {
	s := keySelector(key, recursive)
	termOf := map[attribute]int{}
	addTerm := func(t term) {
		if i, ok := termOf[t.attribute]; !ok {
			termOf[t.attribute], s.terms = len(s.terms), append(s.terms, t)
		} else if len(t.values) < len(s.terms[i].values) {
			s.terms[i] = t
		}
	}
	if predicate.Field != nil && !predicate.Field.Empty() {
		s.field = predicate.Field
		for _, r := range s.field.Requirements() {
			s.weight += 1 + len(r.Value)/bytesPerWeight
			if requiresValue(r.Operator) && len(r.Field)+len(r.Value) <= maxTermBytes {
				addTerm(term{attribute{fieldAttribute, r.Field}, []string{r.Value}})
			}
		}
	}
	if predicate.Label != nil && !predicate.Label.Empty() {
		s.label = predicate.Label
		requirements, _ := s.label.Requirements()
		for _, r := range requirements {
			values := r.ValuesUnsorted()
			s.weight += 1 + len(values)/maxTermValues
			if requiresValue(r.Operator()) && len(values) <= maxTermValues {
				addTerm(term{attribute{labelAttribute, r.Key()}, slices.Compact(slices.Sorted(slices.Values(values)))})
			}
		}
	}
	if predicate.ShardingEnabled() {
		s.shard = predicate.ShardSelector
		s.weight += len(s.shard.Requirements())
		// A shard selector fails on all objects or on none, so one without a name can stand for them.
		if _, err := s.shard.Matches(&eventObject{entry: &Entry{body: body{text: blankText}}}); err != nil {
			return nil, apierrors.NewBadRequest(fmt.Sprintf("invalid shard selector: %v", err))
		}
	}
	return s, nil
}

func keySelector(key string, recursive bool) *Selector {
	if recursive {
		return &Selector{start: key, end: strings.TrimSuffix(key, "/") + string('/'+1), recursive: true}
	}
	return &Selector{start: key, end: key + "\x00"}
}

func requiresValue(op selection.Operator) bool {
	return op == selection.Equals || op == selection.DoubleEquals || op == selection.In
}

func (s *Selector) covers(key string) bool { return s.start <= key && key < s.end }

// matches is false for a nil or unreadable entry.
func (s *Selector) matches(e *Entry) bool {
	if !s.matchesAnyShard(e) {
		return false
	}
	if s.shard == nil {
		return true
	}
	matches, err := s.shard.Matches(&eventObject{entry: e})
	return matches && err == nil
}

// mayMatch is matches at no more cost than dispatch would bear. Of a heavy selector it tests a few terms.
func (s *Selector) mayMatch(e *Entry) bool {
	if s.weight <= maxSharedWeight {
		return s.matches(e)
	}
	return e != nil && !slices.ContainsFunc(s.terms[:min(len(s.terms), maxSharedWeight)], func(t term) bool { return !t.holdsFor(e) })
}

func (s *Selector) matchesAnyShard(e *Entry) bool {
	return e != nil && e.unreadable == nil && s.covers(e.key) &&
		(s.field == nil || s.field.Matches((*entryFields)(e))) &&
		(s.label == nil || s.label.Matches((*entryLabels)(e)))
}

// identity is equal for selectors that match the same entries for the same reasons. It is built
// from the requirements because String does not escape, and cannot tell nothing from everything.
// It is empty for a selector that is too heavy to share a group.
func (s *Selector) identity() string {
	if s.weight > maxSharedWeight {
		return ""
	}
	id := fmt.Appendf(nil, "%q%q", s.start, s.end)
	if s.label != nil {
		requirements, selectable := s.label.Requirements()
		id = fmt.Appendf(id, " labels %t", selectable)
		for _, r := range requirements {
			id = fmt.Appendf(id, "%q%q%q", r.Key(), r.Operator(), r.ValuesUnsorted())
		}
	}
	if s.field != nil {
		id = fmt.Appendf(id, " fields %q", s.field.Requirements())
	}
	if s.shard != nil {
		id = fmt.Appendf(id, " shard %q", s.shard.String())
	}
	return string(id)
}
