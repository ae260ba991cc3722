package compact

import (
	"bytes"
	stdjson "encoding/json"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/json"
	"sigs.k8s.io/randfill"
)

func FuzzUnstructured(f *testing.F) {
	f.Add([]byte(`{"a":[1,1.0,-0.0,1e300,-9223372036854775808,"",null,true,false,[],{}],"":{"a":"a"}}`))
	f.Add([]byte(`{"a":"` + string(bytes.Repeat([]byte("compress me "), 100)) + `"}`))
	f.Add([]byte(`[[[["\u0000"]]]]`))
	f.Fuzz(func(t *testing.T, data []byte) {
		if bytes.Count(data, []byte("["))+bytes.Count(data, []byte("{")) >= maxDepth-2 {
			t.Skip("may be too deep to be packed")
		}
		p := NewPacker()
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
	types := apiTypes(f)
	f.Add(uint8(0), shapes[0].stored(f, 0))
	for kind := 0; kind < len(types); kind += 7 {
		f.Add(uint8(kind), []byte("\x0a\x05\x0a\x03pod"))
	}
	f.Fuzz(func(t *testing.T, kind uint8, data []byte) {
		p := NewPacker()
		roundTrip(t, p, randomObject(randfill.NewFromGoFuzz(data), types[int(kind)%len(types)]))
		if pod := (&corev1.Pod{}); pod.Unmarshal(data) == nil {
			roundTrip(t, p, pod)
		}
	})
}
