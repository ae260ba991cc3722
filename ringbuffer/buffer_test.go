package ringbuffer

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
)

func TestBufferAgreesWithASlice(t *testing.T) {
	for seed := range uint64(50) {
		rng := rand.New(rand.NewPCG(seed, 0))
		var b Buffer[int64]
		var model []int64 // each item is its own position
		var start int64
		for step := range 2000 {
			// The bias changes sides, so that the buffer both grows and drains.
			switch bias := 3 + 4*(step/250%2); {
			case rng.IntN(10) < bias && len(model) > 0:
				if got := b.Pop(); got != model[0] {
					t.Fatalf("seed %d: popped %d, want %d", seed, got, model[0])
				}
				model, start = model[1:], start+1
			case rng.IntN(4) == 0:
				start--
				b.PushFront(start)
				model = slices.Insert(model, 0, start)
			default:
				b.Push(b.End())
				model = append(model, start+int64(len(model)))
			}
			if got := b.AppendTo(nil, b.Start(), b.End()); b.Start() != start || b.Len() != len(model) || !slices.Equal(got, model) {
				t.Fatalf("seed %d: holds %v from %d, want %v from %d", seed, got, b.Start(), model, start)
			}
			if len(b.slots) > max(minCapacity, 4*len(model)) {
				t.Fatalf("seed %d: %d slots for %d items", seed, len(b.slots), len(model))
			}
		}
	}
}

func TestPopLetsGoOfTheItem(t *testing.T) {
	var b Buffer[*int]
	b.Push(new(1))
	b.Pop()
	if slices.ContainsFunc(b.slots, func(p *int) bool { return p != nil }) {
		t.Error("a slot still points to the popped item")
	}
}

func TestAtRefusesAPositionThatIsGone(t *testing.T) {
	var b Buffer[int]
	b.Push(1)
	b.Push(2)
	b.Pop()
	defer func() {
		if recover() == nil {
			t.Error("no panic")
		}
	}()
	b.At(0)
}

func Example() {
	var b Buffer[string]
	b.Push("a")
	reader := b.End()
	b.Push("b")
	b.Push("c")
	b.Pop()
	fmt.Println(reader >= b.Start(), b.AppendTo(nil, reader, b.End()))
	// Output: true [b c]
}
