package suite

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crowsnest/crowsnest/bench/internal/dataset"
	"github.com/crowsnest/crowsnest/bench/internal/report"
)

// heavySelector times an event that comes right after five writes to an object with 10,000 labels,
// which a watch in that object's namespace tests against 10,000 requirements.
func heavySelector(t *trial) (err error) {
	name := types.NamespacedName{Namespace: "heavy", Name: "labels"}
	heavy := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: name.Namespace, Name: name.Name, Labels: map[string]string{}}}
	requirements := make([]string, t.many(10_000))
	for i := range requirements {
		requirements[i], heavy.Labels["b"+strconv.Itoa(i)] = "!a"+strconv.Itoa(i), "x"
	}
	value, err := runtime.Encode(t.server.Codec, heavy)
	if err != nil {
		return err
	}
	etcd, err := connect(t.Etcd.URL)
	if err != nil {
		return err
	}
	defer func() {
		_, deleteErr := etcd.Delete(context.Background(), t.Dataset.Key(name))
		err = errors.Join(err, deleteErr, etcd.Close())
	}()

	refused, stop := t.startHeavyWatch(name.Namespace, strings.Join(requirements, ","))
	defer stop()
	// The heavy watcher, the decoder and etcd compete for the cores, so single rounds vary tenfold.
	delays := make([]float64, 101)
	for i := range delays {
		var delay []float64
		c := crowd{members: []member{timed(&delay, 1)}, writes: Writes{Indexes: []int{0}}}
		c.members[0].selector = dataset.IDLabel + "%3D0"
		c.before = func() (err error) {
			for n := 0; n < 5 && err == nil; n++ {
				_, err = etcd.Put(context.Background(), t.Dataset.Key(name), string(value))
			}
			return err
		}
		if _, err := t.deliver(strconv.Itoa(i), c); err != nil {
			return err
		}
		delays[i] = delay[0]
	}
	return t.ask("Record", Figure{Row: t.step.rows[0].id, Value: report.Percentile(delays, 50), Detail: refused}, nil)
}

// startHeavyWatch returns once the server has answered. A refusal is a fair answer, which the row shows.
func (t *trial) startHeavyWatch(namespace, selector string) (refusal string, stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	sink := &drain{header: http.Header{}, status: make(chan int, 1)}
	target := t.Dataset.Path(types.NamespacedName{Namespace: namespace}) + "?watch=true&labelSelector=" + url.QueryEscape(selector)
	var running sync.WaitGroup
	running.Go(func() { t.server.ServeHTTP(sink, t.request(ctx, target, jsonFormat)) })
	if status := <-sink.status; status != http.StatusOK {
		refusal = fmt.Sprintf("the selector got %d", status)
	}
	return refusal, func() {
		cancel()
		running.Wait()
	}
}

// A drain discards a response, and passes on its status.
type drain struct {
	header http.Header
	status chan int
}

func (d *drain) Header() http.Header         { return d.header }
func (d *drain) WriteHeader(status int)      { d.status <- status }
func (d *drain) Write(p []byte) (int, error) { return len(p), nil }
func (d *drain) Flush()                      {}
