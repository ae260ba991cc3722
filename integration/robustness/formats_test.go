package robustness

import (
	"bytes"
	"context"
	"encoding/hex"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/apis/example"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

// listFormats are a query and an Accept header each. Go's client also asks for gzip.
func listFormats() (formats [][2]string) {
	for _, mediaType := range []string{runtime.ContentTypeJSON, runtime.ContentTypeYAML, runtime.ContentTypeProtobuf} {
		formats = append(formats, [2]string{"", mediaType})
		for _, version := range []string{"v1", "v1beta1"} {
			formats = append(formats, [2]string{"", mediaType + ";as=PartialObjectMetadataList;g=meta.k8s.io;v=" + version})
		}
	}
	return append(formats, [2]string{"&pretty=true", runtime.ContentTypeJSON}, [2]string{"&includeObject=Object", "application/json;as=Table;g=meta.k8s.io;v=v1"})
}

// Workloads come and go beside lists in every format, and each leaves a survivor. So the budget takes back
// history and shared bytes, and bases lose their users, while lists are using them.
func TestListsInEveryFormatWhileMemoryIsReclaimed(t *testing.T) {
	t.Parallel()
	const workloads, replicas, size = 16, 30, 10_000
	s := startSystem(t, profile{historyEvents: 16, memoryBudget: 512 << 10}, roomy)
	s.replicas[1].process.Load().stop()
	cache, server := s.replicas[0].serveOverHTTP(t)

	// A Pod has its number wherever a format has its name, and a list must have the Pods of its revision.
	numbers := regexp.MustCompile(`pod-\d+-\d+\.`)
	list := func(ctx context.Context, format [2]string) error {
		truth := s.witness.read().last()
		url := fmt.Sprintf("%s/apis/%s/v1/pods?resourceVersionMatch=Exact&resourceVersion=%d%s", server.URL, example.GroupName, truth.number, format[0])
		req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
		expect.NoError(t, err)
		req.Header.Set("Accept", format[1])
		response, err := server.Client().Do(req)
		if err != nil {
			return err
		}
		defer func() { _ = response.Body.Close() }()
		body, err := io.ReadAll(response.Body)
		if response.StatusCode == http.StatusTooManyRequests {
			return nil
		}
		got := map[string]bool{}
		for _, name := range numbers.FindAll(body, -1) {
			got[resourcePrefix+"a/"+string(name)] = true
		}
		for key := range truth.state.Items {
			if !got[key] || len(got) != len(truth.state.Items) || err != nil {
				return fmt.Errorf("%q at %d: status %d with %d Pods (%v), want %d with %s", format, truth.number, response.StatusCode, len(got), err, len(truth.state.Items), key)
			}
		}
		if whole := !strings.Contains(format[1], "Partial"); whole && bytes.Count(body, []byte(strings.Repeat("_", size))) != len(got) {
			return fmt.Errorf("%q at %d lacks the content of some Pod", format, truth.number)
		}
		return nil
	}
	// Until the writes are done, each format is listed once in a hundred of them at most. On a slow machine,
	// lists without a pause would leave the writer no core.
	var lists, writes atomic.Int64
	var written atomic.Bool
	for _, format := range listFormats() {
		var due int64
		defer testenv.Repeat(t, 200*time.Millisecond, func(ctx context.Context) error {
			if writes.Load() < due && !written.Load() {
				return nil
			}
			due += 100
			lists.Add(1)
			return list(ctx, format)
		})()
	}
	write := func(op clientv3.Op) {
		s.mustWriteDirectly(op)
		writes.Add(1)
	}

	create := func(workload, n int, text string) (keys []string) {
		for i := range n {
			pod := testenv.Pod(fmt.Sprintf("a/pod-%d-%d.", workload, i))
			pod.Status.Message = text + strings.Repeat("_", size)
			keys = append(keys, etcdKey(testenv.ID(pod)))
			write(clientv3.OpPut(keys[i], runtime.EncodeOrDie(testenv.ProtobufCodec, pod)))
		}
		return keys
	}
	// These make each list large enough to hold its objects until it has been sent.
	create(workloads, 64, "")
	for workload := range workloads {
		for _, key := range create(workload, replicas, noise(workload))[:replicas-1] {
			write(clientv3.OpDelete(key))
		}
	}
	// History lets go of the deletions.
	create(workloads, 64, "")
	written.Store(true)
	// A survivor may keep its base, which is about its own size.
	testenv.Eventually(t, func() error {
		if held := cache.Status().Memory.Entries; held > (workloads+1)*size*3/2 || lists.Load() < int64(10*len(listFormats())) {
			return fmt.Errorf("after %d lists, the survivors still hold %d bytes", lists.Load(), held)
		}
		return nil
	})
	expect.Equal(t, "sharing stopped", cache.Status().Resources[0].SharingStopped, false)
}

// noise is the same for the Pods of one workload, and unlike any other's.
func noise(workload int) string {
	text := make([]byte, 1000)
	_, _ = rand.NewChaCha8([32]byte{byte(workload)}).Read(text) // never fails
	return hex.EncodeToString(text)
}
