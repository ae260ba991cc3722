package compact

import (
	"bytes"
	stdjson "encoding/json"
	"math/rand"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/json"
	"sigs.k8s.io/randfill"
)

// FuzzDelta makes the longest chain of any three images.
func FuzzDelta(f *testing.F) {
	pod := podJSON(f, 0)[:600]
	f.Add(pod, podJSON(f, 1)[:700], append(pod[300:], pod[:350]...), "small-deployment")
	f.Add([]byte{}, []byte("a"), []byte{}, "")
	f.Add(make([]byte, 100), make([]byte, 300), bytes.Repeat([]byte("ab\x00"), 99), "\x00\x00\x00\x00\x00\x00\x00\x00ab")
	f.Fuzz(func(t *testing.T, base, sibling, version []byte, identity string) {
		var d differ
		v, parent := &Packed{storedAs: asPlain, data: string(base), family: &family{}}, base
		for _, want := range [][]byte{sibling, version} {
			delta, _ := d.diff(string(parent), identity, want)
			v, parent = &Packed{storedAs: asDelta, data: string(delta), parent: v, family: v.family}, want
			got := new(expander).expand(v, identity)
			if got.data != string(want) {
				t.Fatalf("got %q, want %q", got.data, want)
			}
			at := 0
			for _, p := range got.segments {
				if p.end < at || p.stable != "" && p.stable != got.data[at:p.end] {
					t.Fatalf("the piece at %d is %+v", at, p)
				}
				at = p.end
			}
			if at != len(want) {
				t.Fatalf("the pieces cover %d of %d bytes", at, len(want))
			}
		}
	})
}

func FuzzUnstructured(f *testing.F) {
	f.Add([]byte(`{"a":[1,1.0,-0.0,1e300,-9223372036854775808,"",null,true,false,[],{}],"":{"a":"a"}}`))
	f.Add([]byte(`{"a":"` + string(bytes.Repeat([]byte("compress me "), 100)) + `"}`))
	f.Add([]byte(`[[[["\u0000"]]]]`))
	f.Fuzz(func(t *testing.T, data []byte) {
		if bytes.Count(data, []byte("["))+bytes.Count(data, []byte("{")) >= maxDepth-2 {
			t.Skip("may be too deep to be packed")
		}
		p := newPacker(t)
		var value, withNumbers any
		if json.Unmarshal(data, &value) == nil {
			roundTrip(t, p, withValue(value))
		}
		d := stdjson.NewDecoder(bytes.NewReader(data))
		d.UseNumber()
		if d.Decode(&withNumbers) == nil {
			roundTrip(t, p, withValue(withNumbers))
		}
	})
}

// FuzzTyped uses its input twice: to fill an object of any kind, and as a Pod
// in protobuf, which gives the states that real decoding leaves behind.
func FuzzTyped(f *testing.F) {
	types := apiTypes()
	f.Add(uint16(0), shapes[0].stored(f, 0))
	for kind := 0; kind < len(types); kind += 37 {
		f.Add(uint16(kind), []byte("\x0a\x05\x0a\x03pod"))
	}
	f.Fuzz(func(t *testing.T, kind uint16, data []byte) {
		p := newPacker(t)
		obj := randomObject(forAPITypes(randfill.NewFromGoFuzz(data)), types[int(kind)%len(types)])
		checkRelatives(t, p, rand.New(rand.NewSource(int64(len(data)))), obj, map[string]int{})
		if pod := (&corev1.Pod{}); pod.Unmarshal(data) == nil {
			roundTrip(t, p, pod)
		}
	})
}
