package compact

import (
	"fmt"
	goruntime "runtime"
	"strings"
	"sync"
	"testing"
	"weak"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
)

func TestOnlyStringsOfTwoOwnersAreShared(t *testing.T) {
	p, text := NewPacker(), strings.Repeat("u", 100)
	for range 3 {
		if size := p.Pack("a", hold(text)).Size(); size < len(text) || p.TableSize() != 0 {
			t.Fatalf("one owner: payload of %d bytes, table of %d", size, p.TableSize())
		}
	}
	if size := p.Pack(otherOwner(), hold(text)).Size(); size >= len(text) || p.TableSize() < len(text) {
		t.Fatalf("two owners: payload of %d bytes, table of %d", size, p.TableSize())
	}
}

// numbered returns an object with count distinct strings of about length bytes.
func numbered(n, count, length int) runtime.Object {
	list := make([]any, count)
	for i := range list {
		list[i] = fmt.Sprintf("%d/%0*d", n, length, i)
	}
	return withValue(list)
}

func TestFullTableIsReplaced(t *testing.T) {
	for name, c := range map[string]struct{ count, length int }{"by text": {4, 10_000}, "by count": {500, 1}} {
		t.Run(name, func(t *testing.T) {
			p := NewPacker()
			var packed []Packed
			tables := map[*table]bool{}
			for n := range 100 {
				p.Pack("a", numbered(n, c.count, c.length))
				packed = append(packed, p.Pack(otherOwner(), numbered(n, c.count, c.length)))
				tables[packed[n].from.table] = true
				if in := &p.first.strings; in.text > maxTableText+maxSharedLen || len(in.entries) > maxTableEntries {
					t.Fatalf("the table has %d entries and %d bytes of text", len(in.entries), in.text)
				}
			}
			if len(tables) < 3 {
				t.Fatalf("only %d tables were used", len(tables))
			}
			for n := range packed {
				checkUnpack(t, packed[n], numbered(n, c.count, c.length))
			}

			first := weak.Make(packed[0].from.table)
			clear(packed)
			clear(tables)
			goruntime.GC()
			if first.Value() != nil {
				t.Error("the first table outlived its objects")
			}
			goruntime.KeepAlive(p)
		})
	}
}

// Readers unpack while writers grow the table, box its entries and replace it.
func TestConcurrentUse(t *testing.T) {
	p := NewPacker()
	var wg sync.WaitGroup
	for worker := range 4 {
		wg.Go(func() {
			for n := range 60 {
				obj := numbered(n, 100, 400)
				keys := map[string]any{}
				for _, s := range numbered(n+1, 100, 400).(*unstructured.Unstructured).Object["value"].([]any) {
					keys[s.(string)] = nil // admitted as keys now, boxed in the next round
				}
				obj.(*unstructured.Unstructured).Object["next"] = keys
				packed := p.Pack(key(worker), obj.DeepCopyObject())
				wg.Go(func() { checkUnpack(t, packed, obj) })
				checkUnpack(t, packed, obj)
				_ = p.TableSize()
			}
		})
	}
	wg.Wait()
}
