package apiwatch

import (
	"context"
	"errors"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/crowsnest/crowsnest/internal/pause"
)

const (
	minRetryDelay = 50 * time.Millisecond
	maxRetryDelay = 4 * time.Second
	// healthyAfter is how long a watch has to last for the retry delay to start over.
	healthyAfter = 10 * time.Second
)

// ErrEnded is what Next makes of a watch that closes without an error.
var ErrEnded = errors.New("the storage ended the watch")

// Next returns a watch's next event, or why there is none. It returns no event that arrived after ctx ended.
func Next(ctx context.Context, w watch.Interface) (watch.Event, error) {
	var event watch.Event
	var open bool
	select {
	case <-ctx.Done():
	case event, open = <-w.ResultChan():
	}
	switch {
	case ctx.Err() != nil:
		return watch.Event{}, context.Cause(ctx)
	case !open:
		return watch.Event{}, ErrEnded
	case event.Type == watch.Error:
		return watch.Event{}, apierrors.FromObject(event.Object)
	}
	return event, nil
}

// Retry keeps a consumer watching until ctx ends. attempt watches for as long as it can, and
// failed is told why it stopped. The pauses between attempts grow while those end quickly.
func Retry(ctx context.Context, attempt func(context.Context) error, failed func(context.Context, error)) {
	retry := pause.Backoff{Min: minRetryDelay, Max: maxRetryDelay}
	for {
		began := time.Now()
		err := attempt(ctx)
		if ctx.Err() != nil {
			return
		}
		failed(ctx, err)
		if time.Since(began) > healthyAfter {
			retry.Reset()
		}
		if !retry.Wait(ctx) {
			return
		}
	}
}
