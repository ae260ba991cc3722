package dataset

import (
	"hash/fnv"
	"math/rand/v2"
)

// consonants is the alphabet of Kubernetes' generated names.
const consonants = "bcdfghjklmnpqrstvwxz2456789"

type random struct{ *rand.Rand }

// newRandom returns the same sequence for the same arguments.
func newRandom(topic string, n uint64) random { return random{rand.New(rand.NewPCG(hash(topic), n))} }

func hash(text string) uint64 {
	h := fnv.New64a()
	_, _ = h.Write([]byte(text))
	return h.Sum64()
}

func (r random) text(alphabet string, n int) string {
	out := make([]byte, n)
	for i := range out {
		out[i] = alphabet[r.IntN(len(alphabet))]
	}
	return string(out)
}

func (r random) word(n int) string            { return r.text(consonants, n) }
func (r random) hex(n int) string             { return r.text("0123456789abcdef", n) }
func (r random) pick(values ...string) string { return values[r.IntN(len(values))] }
func (r random) oneIn(n int) bool             { return r.IntN(n) == 0 }

func (r random) uid() string {
	return r.hex(8) + "-" + r.hex(4) + "-4" + r.hex(3) + "-a" + r.hex(3) + "-" + r.hex(12)
}

func (r random) bytes(n int) []byte {
	out := make([]byte, n)
	for i := range out {
		out[i] = byte(r.Uint32())
	}
	return out
}
