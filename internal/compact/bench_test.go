package compact

import (
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
)

// BenchmarkPods sets Pack beside decoding, and Unpack beside DeepCopyObject.
func BenchmarkPods(b *testing.B) {
	const n = 64
	for _, s := range shapes {
		p := newPacker(b)
		var (
			keys    [n]string
			stored  [n][]byte
			objects [n]runtime.Object
			packed  [n]*Packed
		)
		for i := range n {
			keys[i], stored[i] = key(i), s.stored(b, i)
			objects[i] = s.decode(b, stored[i])
			// Other pods than those above, whose managed fields would be
			// found in package unique, as they are not in a server.
			packed[i] = p.Pack(keys[i], s.pod(b, n+i), nil)
		}
		run := func(name string, step func(i int)) {
			b.Run(s.name+"/"+name, func(b *testing.B) {
				b.ReportAllocs()
				for i := 0; b.Loop(); i++ {
					step(i % n)
				}
			})
		}
		run("Decode", func(i int) { s.decode(b, stored[i]) })
		// Pack meets an object that was just decoded, and so is in the CPU's cache.
		run("Pack", func(i int) { p.Pack(keys[i%2], objects[i%2], nil) })
		earlier := p.Pack(keys[0], objects[0], nil)
		run("PackUpdate", func(int) { p.Pack(keys[0], objects[0], earlier) })
		run("DeepCopy", func(i int) { objects[i].DeepCopyObject() })
		run("Unpack", func(i int) { packed[i].Unpack(keys[i]) })
	}
}

func BenchmarkPackSecret(b *testing.B) {
	p, secret := newPacker(b), randomSecret(0, 10_000)
	b.ReportAllocs()
	for b.Loop() {
		p.Pack("a", secret, nil)
	}
}
