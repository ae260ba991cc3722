// Package ringbuffer provides a cyclic buffer whose items are addressed by position.
//
// An item keeps its position for as long as it is in the buffer, and positions are handed out in
// order. A reader can therefore remember where it was with one number, and learn from
// [Buffer.Start] whether that place is gone. The buffer grows as needed and shrinks as it empties.
package ringbuffer

import "fmt"

const minCapacity = 8

// Buffer holds the items at positions [Start, End). The zero value is empty and starts at 0.
// It is not safe for concurrent use.
type Buffer[T any] struct {
	slots      []T // a power of two long, so that a position's low bits are its slot
	start, end int64
}

// Start is the position of the oldest item.
func (b *Buffer[T]) Start() int64 { return b.start }

// End is the position that the next pushed item will get.
func (b *Buffer[T]) End() int64 { return b.end }

// Len is the number of items.
func (b *Buffer[T]) Len() int { return int(b.end - b.start) }

// At returns the item at a position, which must be in [Start, End).
func (b *Buffer[T]) At(position int64) T {
	if position < b.start || position >= b.end {
		panic(fmt.Sprintf("ringbuffer: position %d is outside [%d, %d)", position, b.start, b.end))
	}
	return *b.slot(position)
}

// AppendTo appends the items at [from, to) to dst.
func (b *Buffer[T]) AppendTo(dst []T, from, to int64) []T {
	for position := from; position < to; position++ {
		dst = append(dst, b.At(position))
	}
	return dst
}

// Push adds an item at End.
func (b *Buffer[T]) Push(item T) {
	b.makeRoom()
	*b.slot(b.end) = item
	b.end++
}

// PushFront adds an item just before Start, which may make positions negative.
func (b *Buffer[T]) PushFront(item T) {
	b.makeRoom()
	b.start--
	*b.slot(b.start) = item
}

// Pop removes and returns the item at Start. The buffer must not be empty.
func (b *Buffer[T]) Pop() T {
	item := b.At(b.start)
	*b.slot(b.start) = *new(T)
	b.start++
	// Shrinking at a quarter leaves slack, so that a steady length never resizes back and forth.
	if len(b.slots) > minCapacity && b.Len() <= len(b.slots)/4 {
		b.resize(len(b.slots) / 2)
	}
	return item
}

func (b *Buffer[T]) slot(position int64) *T {
	return &b.slots[position&int64(len(b.slots)-1)]
}

func (b *Buffer[T]) makeRoom() {
	if b.Len() == len(b.slots) {
		b.resize(max(2*len(b.slots), minCapacity))
	}
}

func (b *Buffer[T]) resize(capacity int) {
	old := *b
	b.slots = make([]T, capacity)
	for position := b.start; position < b.end; position++ {
		*b.slot(position) = *old.slot(position)
	}
}
