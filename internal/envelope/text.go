package envelope

import "bytes"

// text is an envelope that is the same for any items.
type text struct {
	head, tail []byte
	traits     Traits
}

func (e text) Head(int, int64) []byte { return e.head }
func (e text) Tail() []byte           { return e.tail }
func (e text) Traits() Traits         { return e.traits }

// inside returns what lies between the head and the tail.
func (e text) inside(list []byte) (_ []byte, ok bool) {
	rest, hasHead := bytes.CutPrefix(list, e.head)
	rest, hasTail := bytes.CutSuffix(rest, e.tail)
	return rest, hasHead && hasTail
}
