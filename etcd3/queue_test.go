package etcd3

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/ledger"
)

func records(size int, revisions ...int64) (all []Record) {
	for _, revision := range revisions {
		all = append(all, Record{Revision: revision, Value: make([]byte, size)})
	}
	return all
}

func TestALargeBacklogIsCutBetweenRevisions(t *testing.T) {
	account := ledger.New(1 << 30).OpenFirm()
	q := newBatchQueue(account)
	expect.NoError(t, q.push(t.Context(), Batch{Kind: Changes, Records: records(maxBatchBytes/2, 1, 2, 2, 2, 3, 4, 5), Revision: 5}))
	q.close(context.Canceled)
	var cuts [][2]int64
	for batch, err := q.pop(); err == nil; batch, err = q.pop() {
		cuts = append(cuts, [2]int64{int64(len(batch.Records)), batch.Revision})
		account.Add(-batch.bytes)
	}
	expect.Equal(t, "records and revision of each batch", cuts, [][2]int64{{4, 2}, {2, 4}, {1, 5}})
	expect.Equal(t, "bytes left", account.Bytes(), 0)
}

func TestReadAheadStaysWithinTheLedger(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const limit = 16 << 20
		account := ledger.New(limit).OpenFirm()
		q := newBatchQueue(account)
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		for q.push(ctx, Batch{Kind: Fill, Records: records(512<<10, 1)}) == nil {
		}
		if held := account.Bytes(); held < limit/8 || held > limit/4 {
			t.Errorf("%d bytes wait for a stuck consumer", held)
		}
		q.discard()
		expect.Equal(t, "bytes left", account.Bytes(), 0)
	})
}
