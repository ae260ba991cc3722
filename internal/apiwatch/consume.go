package apiwatch

import (
	"context"
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/storage"

	"github.com/crowsnest/crowsnest/internal/pause"
)

const (
	minRetryDelay = 50 * time.Millisecond
	maxRetryDelay = 4 * time.Second
	// healthyAfter is how long a watch has to last for the retry delay to start over.
	healthyAfter = 10 * time.Second

	causeNoWatchList metav1.CauseType = "WatchListUnsupported"
)

var (
	// ErrEnded is what Next makes of a watch that closes without an error.
	ErrEnded = errors.New("the storage ended the watch")
	// ErrNoWatchList refuses a watch-list on an etcd without progress requests. It is a 500, on
	// which an informer lists and then watches.
	ErrNoWatchList = noWatchList()
)

func noWatchList() error {
	err := apierrors.NewInternalError(fmt.Errorf("watch-list needs the storage feature %s, which this etcd lacks", storage.RequestWatchProgress))
	err.ErrStatus.Details.Causes[0].Type = causeNoWatchList
	return err
}

// IsNoWatchList recognizes ErrNoWatchList, also after it has travelled as an error event.
func IsNoWatchList(err error) bool { return apierrors.HasStatusCause(err, causeNoWatchList) }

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
