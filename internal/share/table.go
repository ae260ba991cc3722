package share

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crowsnest/crowsnest/internal/encoded"
	"github.com/crowsnest/crowsnest/internal/envelope"
	"github.com/crowsnest/crowsnest/internal/upstream"
)

// A row in compact JSON ends with its object.
const objectMember, noObject, rowEnd = `"object":`, "null", "}"

// table makes the rows of one Table. Their cells depend on the moment, and are made afresh. Most of a
// row is its object's metadata, which is the very item of a list of metadata, and so is kept.
type table struct {
	whole, cells batchEncoder
	store        *encoded.Store
	metadata     encoded.Sender
	// gaveUp is set once rows could not be matched with their objects.
	gaveUp bool
}

// rowEncoder takes the rows that the server has made of a sample.
func (l *takenList) rowEncoder(ctx context.Context, whole batchEncoder, sample []encoded.Object, rows [][]byte) itemEncoder {
	if l.Store == nil || l.Store.Confidential() || !whole.choice.RowsHaveMetadata() {
		return whole.encodeAnew
	}
	t := &table{whole: whole, cells: whole, store: l.Store, metadata: l.metadataSender()}
	t.cells.choice = whole.choice.WithRows(metav1.IncludeNone)
	items, err := t.metadata.Read(ctx, t.store, sample, new(bytes.Buffer))
	if err != nil || !slices.EqualFunc(rows, items, func(row, item []byte) bool { return bytes.HasSuffix(row, []byte(objectMember+string(item)+rowEnd)) }) {
		return whole.encodeAnew
	}
	return t.encode
}

// metadataSender has an envelope made only if an object lacks its bytes.
func (l *takenList) metadataSender() encoded.Sender {
	encoder := sync.OnceValues(func() (batchEncoder, error) {
		e := batchEncoder{list: l, choice: upstream.Accepting(upstream.MetadataList)}
		var empty bytes.Buffer
		_, err := e.serve(&empty, func(*Resource) []runtime.Object { return nil })
		if err == nil {
			e.around, err = envelope.Read(runtime.ContentTypeJSON, empty.Bytes())
		}
		return e, err
	})
	return l.sender(upstream.MetadataList, ",", func(objects []runtime.Object, scratch *bytes.Buffer) ([][]byte, error) {
		e, err := encoder()
		if err != nil {
			return nil, err
		}
		return e.encodeToKeep(objects, scratch)
	})
}

func (t *table) encode(ctx context.Context, objects []encoded.Object, body *bytes.Buffer) ([][]byte, error) {
	if t.gaveUp {
		return t.whole.encodeAnew(ctx, objects, body)
	}
	cells, metadata := encoded.GetBuffer(), encoded.GetBuffer()
	defer encoded.PutBuffer(cells)
	defer encoded.PutBuffer(metadata)
	// Without its object, only a cell with the name tells whose a row is.
	rows, err := t.cells.encodeInOrder(decode(objects), cells, func(row []byte, m objectID) bool {
		return bytes.HasSuffix(row, []byte(objectMember+noObject+rowEnd)) && bytes.Contains(row, []byte(`"`+m.name+`"`))
	})
	if t.gaveUp = errors.Is(err, errOutOfOrder); t.gaveUp {
		return t.whole.encodeAnew(ctx, objects, body)
	} else if err != nil {
		return nil, err
	}
	items, err := t.metadata.Read(ctx, t.store, objects, metadata)
	if err != nil {
		return nil, err
	}
	for i, row := range rows {
		start := body.Len()
		body.Write(row[:len(row)-len(noObject+rowEnd)])
		body.Write(items[i])
		body.WriteString(rowEnd)
		rows[i] = body.Bytes()[start:] // If the buffer grows, this stays in the old one.
	}
	return rows, nil
}
