package testenv

import (
	"context"
	"fmt"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/client-go/tools/cache"
)

// Server is the address that informers connect to. Which store answers there can change.
type Server struct {
	store atomic.Pointer[Store]
}

// NewServer returns a server at which a store answers.
func NewServer(store *Store) *Server {
	s := &Server{}
	s.Serve(store)
	return s
}

// Serve directs new requests to a store. With nil, their connections are refused.
func (s *Server) Serve(store *Store) { s.store.Store(store) }

func (s *Server) connect() (*Store, error) {
	if store := s.store.Load(); store != nil {
		return store, nil
	}
	return nil, &net.OpError{Op: "dial", Net: "tcp", Err: os.NewSyscallError("connect", syscall.ECONNREFUSED)}
}

// Informer is an unmodified client-go informer whose requests go straight to a store.
type Informer struct {
	cache.SharedInformer
	// Lists and WatchLists count the requests for the whole state that a store accepted.
	Lists, WatchLists atomic.Int32
	// Changes counts the watch events that were neither bookmarks nor errors nor initial events.
	Changes atomic.Int32

	server *Server
	scope  Query
	relays sync.WaitGroup
	open   atomic.Pointer[watch.ProxyWatcher]
}

// StartInformer runs an informer, on the namespace and selectors of scope, until the test ends.
func (s *Server) StartInformer(t testing.TB, scope Query) *Informer {
	return s.StartInformerUntil(t.Context(), t, scope)
}

// StartInformerUntil is StartInformer until the end of a context that is derived from the test's.
func (s *Server) StartInformerUntil(ctx context.Context, t testing.TB, scope Query) *Informer {
	i := &Informer{server: s, scope: scope}
	i.SharedInformer = cache.NewSharedInformer(&cache.ListWatch{ListWithContextFunc: i.list, WatchFuncWithContext: i.watch}, NewPod(), 0)
	var running sync.WaitGroup
	running.Go(func() { i.RunWithContext(ctx) })
	t.Cleanup(func() {
		running.Wait()
		i.relays.Wait()
	})
	return i
}

// Disconnect ends the informer's open watch, as a broken connection would.
func (i *Informer) Disconnect() { i.open.Load().Stop() }

// Await waits until the informer has synced and holds a state.
func (i *Informer) Await(t testing.TB, want State) {
	t.Helper()
	Eventually(t, func() error {
		if !i.HasSynced() {
			return fmt.Errorf("the informer has not synced")
		}
		got := State{}
		for _, obj := range i.GetStore().List() {
			pod := obj.(*example.Pod)
			got[ID(pod)] = Revision(pod)
		}
		return got.Equal(want)
	})
}

func (i *Informer) query(opts metav1.ListOptions) Query {
	q := i.scope
	q.RV, q.Match, q.Limit, q.Continue = opts.ResourceVersion, opts.ResourceVersionMatch, opts.Limit, opts.Continue
	q.Bookmarks, q.InitialEvents = opts.AllowWatchBookmarks, opts.SendInitialEvents
	return q
}

func (i *Informer) list(ctx context.Context, opts metav1.ListOptions) (runtime.Object, error) {
	store, err := i.server.connect()
	if err != nil {
		return nil, err
	}
	list, err := store.ListPods(ctx, i.query(opts))
	if err != nil {
		return nil, err
	}
	if opts.Continue == "" {
		i.Lists.Add(1)
	}
	return list, nil
}

func (i *Informer) watch(ctx context.Context, opts metav1.ListOptions) (watch.Interface, error) {
	store, err := i.server.connect()
	if err != nil {
		return nil, err
	}
	stream, err := store.WatchPods(ctx, i.query(opts))
	if err != nil {
		return nil, err
	}
	initial := opts.SendInitialEvents != nil && *opts.SendInitialEvents
	if initial {
		i.WatchLists.Add(1)
	}
	events := make(chan watch.Event)
	client := watch.NewProxyWatcher(events)
	i.open.Store(client)
	i.relays.Go(func() {
		defer close(events)
		defer stream.Stop()
		i.relay(stream, events, client.StopChan(), initial)
	})
	return client, nil
}

// relay stands in for the HTTP handler and the client's decoder.
func (i *Informer) relay(stream Stream, events chan<- watch.Event, stop <-chan struct{}, initial bool) {
	for {
		select {
		case <-stop:
			return
		case e, open := <-stream.ResultChan():
			if !open {
				return
			}
			e.Object = Unwrap(e.Object)
			if e.Type == watch.Bookmark {
				initial = false
			} else if e.Type != watch.Error && !initial {
				i.Changes.Add(1)
			}
			select {
			case events <- e:
			case <-stop:
				return
			}
		}
	}
}
