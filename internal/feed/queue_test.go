package feed

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/memory"
)

func records(size int, revisions ...int64) (all []Record) {
	for _, revision := range revisions {
		all = append(all, Record{Revision: revision, Value: make([]byte, size)})
	}
	return all
}

func TestALargeBacklogIsCutBetweenRevisions(t *testing.T) {
	account := memory.NewBudget(1<<30).Track(nil).Open(memory.Incoming, nil)
	q := newFeed(nil, Config{Account: account})
	expect.NoError(t, q.push(t.Context(), Message{Kind: Changes, Records: records(maxMessageBytes/2, 1, 2, 2, 2, 3, 4, 5), Revision: 5}))
	q.err = context.Canceled
	var cuts [][2]int64
	for message, err := q.pop(); err == nil; message, err = q.pop() {
		cuts = append(cuts, [2]int64{int64(len(message.Records)), message.Revision})
		account.Add(-message.bytes)
	}
	expect.Equal(t, "records and revision of each message", cuts, [][2]int64{{4, 2}, {2, 4}, {1, 5}})
	expect.Equal(t, "bytes left", account.Bytes(), 0)
}

func TestReadAheadStaysWithinTheBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const limit = 16 << 20
		account := memory.NewBudget(limit).Track(nil).Open(memory.Incoming, nil)
		q := newFeed(nil, Config{Account: account})
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		for q.push(ctx, Message{Kind: Fill, Records: records(512<<10, 1)}) == nil {
		}
		if held := account.Bytes(); held < limit/8 || held > limit/4 {
			t.Errorf("%d bytes wait for a stuck consumer", held)
		}
		q.Stop()
		expect.Equal(t, "bytes left", account.Bytes(), 0)
	})
}
