// Package selector says which entries a request is about.
package selector

import (
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"
	"k8s.io/apimachinery/pkg/sharding"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/watchcache/internal/entry"
)

const (
	// MaxLightWeight is the heaviest selector that may be evaluated on a path that others wait for.
	MaxLightWeight = 8
	// MaxTermValues bounds the values of an "in" requirement that is used for indexing.
	MaxTermValues = 32
	// bytesPerWeight is how much of a field's value takes as long to compare as a requirement to check.
	bytesPerWeight = 1024
)

// MaxTermBytes bounds a field requirement that is used for indexing, and the key of a watch. Both
// are handled under the dispatcher's lock. Labels are short anyway.
const MaxTermBytes = 4 << 10

// Kind tells labels from fields.
type Kind uint8

const (
	// None is that of the zero Attribute.
	None Kind = iota
	Label
	Field
)

// Attribute is something about an entry that can be looked up by value.
type Attribute struct {
	Kind Kind
	Name string
}

// Of returns the value of a label or field, or false if there is none or e is nil. A missing
// field counts as empty, as it does to selectors.
func (a Attribute) Of(e *entry.Entry) (string, bool) {
	switch {
	case e == nil:
		return "", false
	case a.Kind == Label:
		return e.Labels().Lookup(a.Name)
	}
	return e.Fields().Get(a.Name), true
}

func (a Attribute) Clone() Attribute { return Attribute{a.Kind, strings.Clone(a.Name)} }

// Term says that every match has one of these values. It narrows the search; the whole
// selector still decides.
type Term struct {
	Attribute
	Values []string
}

func (t Term) HoldsFor(e *entry.Entry) bool {
	value, ok := t.Of(e)
	return ok && slices.Contains(t.Values, value)
}

// Selector says which entries a request is about.
type Selector struct {
	// The key range is [Start, End). Start is a prefix if recursive, and otherwise the only key.
	Start, End string
	Recursive  bool
	// Each of these is nil if it lets everything through.
	label labels.Selector
	field fields.Selector
	shard sharding.Selector
	// Terms has at most one for each attribute.
	Terms []Term
	// Weight is roughly the work of one match, in requirements.
	Weight int
}

// New selects the key, or if recursive all keys under it, filtered by the predicate's
// label, field and shard selectors. A recursive key ends with a slash.
func New(key string, recursive bool, predicate storage.SelectionPredicate) (*Selector, error) {
	s := ForKey(key, recursive)
	termOf := map[Attribute]int{}
	addTerm := func(t Term) {
		if i, ok := termOf[t.Attribute]; !ok {
			termOf[t.Attribute], s.Terms = len(s.Terms), append(s.Terms, t)
		} else if len(t.Values) < len(s.Terms[i].Values) {
			s.Terms[i] = t
		}
	}
	if predicate.Field != nil && !predicate.Field.Empty() {
		s.field = predicate.Field
		for _, r := range s.field.Requirements() {
			s.Weight += 1 + len(r.Value)/bytesPerWeight
			if requiresValue(r.Operator) && len(r.Field)+len(r.Value) <= MaxTermBytes {
				addTerm(Term{Attribute{Field, r.Field}, []string{r.Value}})
			}
		}
	}
	if predicate.Label != nil && !predicate.Label.Empty() {
		s.label = predicate.Label
		requirements, _ := s.label.Requirements()
		for _, r := range requirements {
			values := r.ValuesUnsorted()
			s.Weight += 1 + len(values)/MaxTermValues
			if requiresValue(r.Operator()) && len(values) <= MaxTermValues {
				addTerm(Term{Attribute{Label, r.Key()}, slices.Compact(slices.Sorted(slices.Values(values)))})
			}
		}
	}
	if predicate.ShardingEnabled() {
		s.shard = predicate.ShardSelector
		s.Weight += len(s.shard.Requirements())
		// A shard selector fails on all objects or on none, so one without a name can stand for them.
		if _, err := s.shard.Matches(&metav1.PartialObjectMetadata{}); err != nil {
			return nil, apierrors.NewBadRequest(fmt.Sprintf("invalid shard selector: %v", err))
		}
	}
	return s, nil
}

// ForKey is New without a predicate.
func ForKey(key string, recursive bool) *Selector {
	if recursive {
		return &Selector{Start: key, End: strings.TrimSuffix(key, "/") + string('/'+1), Recursive: true}
	}
	return &Selector{Start: key, End: key + "\x00"}
}

func requiresValue(op selection.Operator) bool {
	return op == selection.Equals || op == selection.DoubleEquals || op == selection.In
}

// Covers reports whether the key is in the range.
func (s *Selector) Covers(key string) bool { return s.Start <= key && key < s.End }

// Matches is false for a nil or unreadable entry.
func (s *Selector) Matches(e *entry.Entry) bool {
	if !s.MatchesAnyShard(e) {
		return false
	}
	if s.shard == nil {
		return true
	}
	namespace, name, uid := e.Names()
	matches, err := s.shard.Matches(&metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, UID: types.UID(uid)}})
	return matches && err == nil
}

// MayMatch is Matches at no more cost than dispatch would bear. Of a heavy selector it tests a few terms.
func (s *Selector) MayMatch(e *entry.Entry) bool {
	if s.Weight <= MaxLightWeight {
		return s.Matches(e)
	}
	return e != nil && !slices.ContainsFunc(s.Terms[:min(len(s.Terms), MaxLightWeight)], func(t Term) bool { return !t.HoldsFor(e) })
}

// MatchesAnyShard is Matches without the shard selector.
func (s *Selector) MatchesAnyShard(e *entry.Entry) bool {
	return e != nil && e.Readable() && s.Covers(e.Key()) &&
		(s.field == nil || s.field.Matches(e.Fields())) &&
		(s.label == nil || s.label.Matches(e.Labels()))
}

// Identity is equal for selectors that match the same entries for the same reasons. It is built
// from the requirements because String does not escape, and cannot tell nothing from everything.
// It is empty for a selector that is too heavy to share a group.
func (s *Selector) Identity() string {
	if s.Weight > MaxLightWeight {
		return ""
	}
	id := fmt.Appendf(nil, "%q%q", s.Start, s.End)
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

// Sharded reports whether there is a shard selector.
func (s *Selector) Sharded() bool { return s.shard != nil }

// Declared parses names made by storage.LabelIndex and storage.FieldIndex, and leaves out any others.
func Declared(names []string) (declared []Attribute) {
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		if label, ok := strings.CutPrefix(name, storage.LabelIndex("")); ok {
			declared = append(declared, Attribute{Label, label})
		} else if field, ok := strings.CutPrefix(name, storage.FieldIndex("")); ok {
			declared = append(declared, Attribute{Field, field})
		}
	}
	return declared
}
