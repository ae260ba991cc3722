package server

import (
	"bytes"
	"context"
	"io"
	"sync"

	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/registry/rest"
)

// relayBuffer is the capacity of each watcher's channel.
const relayBuffer = 128

// A relay does the least that any storage must do for live watchers: one watch on etcd, one
// encoding of each event, one channel send for each watcher. It is only right for watchers that
// have the same options and format, start before the first write and end together.
type relay struct {
	source rest.Watcher

	mu    sync.Mutex
	group *relayGroup
}

type relayGroup struct {
	// ctx is that of the first watcher.
	ctx      context.Context
	channels []chan watch.Event
}

func (r *relay) Watch(ctx context.Context, options *internalversion.ListOptions) (watch.Interface, error) {
	if options.SendInitialEvents != nil {
		return r.source.Watch(ctx, options)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.group == nil || r.group.ctx.Err() != nil {
		source, err := r.source.Watch(ctx, options)
		if err != nil {
			return nil, err
		}
		r.group = &relayGroup{ctx: ctx}
		go r.forward(source, r.group)
	}
	events := make(chan watch.Event, relayBuffer)
	r.group.channels = append(r.group.channels, events)
	return watch.NewProxyWatcher(events), nil
}

func (r *relay) forward(source watch.Interface, group *relayGroup) {
	defer source.Stop()
	for event := range source.ResultChan() {
		event.Object = &encodedOnce{Object: event.Object}
		r.mu.Lock()
		channels := group.channels
		r.mu.Unlock()
		for _, events := range channels {
			select {
			case events <- event:
				continue
			default:
			}
			select {
			case events <- event:
			case <-group.ctx.Done():
				return
			}
		}
	}
}

type encodedOnce struct {
	runtime.Object
	once  sync.Once
	frame bytes.Buffer
	err   error
}

func (e *encodedOnce) GetObject() runtime.Object { return e.DeepCopyObject() }

func (e *encodedOnce) CacheEncode(_ runtime.Identifier, encode func(runtime.Object, io.Writer) error, w io.Writer) error {
	e.once.Do(func() { e.err = encode(e.Object, &e.frame) })
	if e.err != nil {
		return e.err
	}
	_, err := w.Write(e.frame.Bytes())
	return err
}
