package fanout

import "k8s.io/apimachinery/pkg/watch"

// Suspend is for a consumer that stops reading while there is nothing to read. If the watcher is live and its channel
// empty, it sends the marker, and returns what is closed when anything follows that. Otherwise it returns nil.
func (w *Watcher) Suspend(marker watch.Event) <-chan struct{} {
	w.dispatcher.mu.Lock()
	defer w.dispatcher.mu.Unlock()
	if w.state != live || len(w.out.events) > 0 || !w.out.offer(marker, 0) {
		return nil
	}
	w.resumed = make(chan struct{})
	return w.resumed
}

// wakeSuspended follows each send to a live watcher, and its leaving that state. It needs the dispatcher's lock.
func (w *Watcher) wakeSuspended() {
	if w.resumed != nil {
		close(w.resumed)
		w.resumed = nil
	}
}
