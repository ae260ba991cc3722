package cacher

import (
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestWhichStoresReplaceOthers(t *testing.T) {
	name, other := schema.GroupResource{Resource: "things"}, schema.GroupResource{Resource: "others"}
	var l lineage
	first := &store{}
	open := []*Resource{{name: name, Storage: first}}
	expect.Equal(t, "another version", l.succeed(name, open), false)
	first.noteRead()
	expect.Equal(t, "another resource", l.succeed(other, open), false)
	expect.Equal(t, "replaced so far", first.replaced.Load(), false)
	expect.Equal(t, "beside one that was read", l.succeed(name, open), true)
	expect.Equal(t, "replaced", first.replaced.Load(), true)

	now := time.Now()
	l.retire(name, now, time.Minute)
	expect.Equal(t, "after one that was read", l.succeed(name, nil), true)
	l.retire(other, now.Add(time.Hour), time.Minute)
	expect.Equal(t, "names remembered", len(l.closed), 1)
}
