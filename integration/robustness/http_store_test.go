package robustness

import (
	"context"
	"fmt"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/apis/example"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"
	"k8s.io/apiserver/pkg/storage"
	clientrest "k8s.io/client-go/rest"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// httpStore sends lists and watches to an API server, in JSON and protobuf by turns. All else goes to that server's storage.
type httpStore struct {
	storage.Interface
	clients []*clientrest.RESTClient
	turn    atomic.Uint32
}

func newHTTPStore(t *testing.T, direct storage.Interface, server *httptest.Server, codecs serializer.CodecFactory) *httpStore {
	s := &httpStore{Interface: direct}
	for _, contentType := range []string{runtime.ContentTypeJSON, runtime.ContentTypeProtobuf} {
		client, err := clientrest.RESTClientForConfigAndClient(&clientrest.Config{
			Host: server.URL, APIPath: "/apis", QPS: -1,
			ContentConfig: clientrest.ContentConfig{ContentType: contentType, GroupVersion: &examplev1.SchemeGroupVersion, NegotiatedSerializer: codecs.WithoutConversion()},
		}, server.Client())
		expect.NoError(t, err)
		s.clients = append(s.clients, client)
	}
	return s
}

func (s *httpStore) request(key string, opts storage.ListOptions, watch bool) *clientrest.Request {
	p := opts.Predicate
	query := &metav1.ListOptions{
		Watch: watch, ResourceVersion: opts.ResourceVersion, ResourceVersionMatch: opts.ResourceVersionMatch, SendInitialEvents: opts.SendInitialEvents,
		LabelSelector: p.Label.String(), FieldSelector: p.Field.String(), Limit: p.Limit, Continue: p.Continue, AllowWatchBookmarks: p.AllowWatchBookmarks,
	}
	namespace, name, single := strings.Cut(idOf(key), "/")
	if single {
		query.FieldSelector = "metadata.name=" + name
	}
	return s.clients[s.turn.Add(1)%2].Get().MaxRetries(0).NamespaceIfScoped(namespace, namespace != "").Resource("pods").
		SpecificallyVersionedParams(query, metav1.ParameterCodec, metav1.SchemeGroupVersion)
}

// storageError restores what HTTP leaves of an error that says nothing of the data.
func storageError(err error) error {
	if status, ok := err.(apierrors.APIStatus); ok && status.Status().Code >= 500 && !storage.IsTooLargeResourceVersion(err) {
		return fmt.Errorf("%w: %w", context.DeadlineExceeded, err)
	}
	return err
}

func (s *httpStore) GetList(ctx context.Context, key string, opts storage.ListOptions, list runtime.Object) error {
	var external examplev1.PodList
	if err := s.request(key, opts, false).Do(ctx).Into(&external); err != nil {
		return storageError(err)
	}
	internal := list.(*example.PodList)
	internal.ListMeta, internal.Items = external.ListMeta, []example.Pod{}
	for i := range external.Items {
		internal.Items = append(internal.Items, *internalPod(&external.Items[i]))
	}
	return nil
}

func internalPod(external *examplev1.Pod) *example.Pod {
	pod := &example.Pod{}
	if err := testenv.Scheme.Convert(external, pod, nil); err != nil {
		panic(err)
	}
	return pod
}

func (s *httpStore) Watch(ctx context.Context, key string, opts storage.ListOptions) (watch.Interface, error) {
	source, err := s.request(key, opts, true).Watch(ctx)
	if err != nil {
		return nil, storageError(err)
	}
	// The checkers tell from a full channel that a client has fallen behind.
	events := make(chan watch.Event, 16)
	w := watch.NewProxyWatcher(events)
	go func() {
		defer close(events)
		defer source.Stop()
		for event := range source.ResultChan() {
			if external, ok := event.Object.(*examplev1.Pod); ok {
				// Over HTTP, a watch from no particular revision is a watch-list unless it says otherwise.
				if opts.SendInitialEvents == nil {
					delete(external.Annotations, metav1.InitialEventsAnnotationKey)
				}
				event.Object = internalPod(external)
			}
			select {
			case events <- event:
			case <-w.StopChan():
				return
			}
		}
	}()
	return w, nil
}
