package suite

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/crowsnest/crowsnest/bench/internal/check"
)

// updates has eight callers put some objects, each once, through the handler.
func updates(t *trial) error {
	const callers = 8
	indexes := sequence(min(t.many(2000), t.Dataset.Objects), t.Dataset.Objects)
	var bodies [][]byte
	err := t.ask("Values", Writes{Dataset: t.Dataset, Indexes: indexes}, &bodies)
	paths, pathsErr := t.objectPaths(indexes...)
	stamps, stampsErr := t.stamps()
	if err := errors.Join(err, pathsErr, stampsErr); err != nil {
		return err
	}
	c, err := t.measure("", func() error {
		return parallel(callers, func(caller int) (err error) {
			for i := caller; i < len(indexes) && err == nil; i += callers {
				stamps[i].Written = time.Now().UnixNano()
				err = t.put(paths[i], bodies[i], stamps[i])
			}
			return err
		})
	})
	if err != nil {
		return err
	}
	if err := t.read(t.collectionPath(), t.nativeFormat(), check.TallyOf(stamps...)); err != nil {
		return err
	}
	// Later checks and processes must find the objects as the driver has them.
	_, err = t.write(Writes{Indexes: indexes, Batched: true})
	return errors.Join(err, t.record(c.wall/float64(len(indexes))))
}

// put updates an object to a stored value with a new stamp.
func (t *trial) put(path string, value []byte, stamp check.Stamp) error {
	stamp.Replace(value)
	request := t.request(context.Background(), path, t.nativeFormat())
	request.Method, request.Body = http.MethodPut, io.NopCloser(bytes.NewReader(value))
	request.Header.Set("Content-Type", t.nativeFormat())
	r, err := t.fetch(request)
	if err != nil {
		return err
	}
	return r.Tally.SameVersions(check.TallyOf(stamp))
}
