package suite

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crowsnest/crowsnest/bench/internal/cluster"
	"github.com/crowsnest/crowsnest/bench/internal/dataset"
	"github.com/crowsnest/crowsnest/bench/internal/report"
	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/localkube"
	"github.com/crowsnest/crowsnest/integration/ports"
)

// runWhole takes the steps against a kube-apiserver, which is then the subject.
func (t *trial) runWhole() (err error) {
	if err := t.ask("PassRevision", None(false), &t.beforeStart); err != nil {
		return err
	}
	port, err := ports.Reserve()
	if err != nil {
		return err
	}
	defer func() { _ = port.Close() }()
	ctx, config := context.Background(), t.kubeConfig()
	if config.Identity, err = localkube.NewIdentity(port.Address.String()); err != nil {
		return err
	}
	if t.kube, err = localkube.Start(ctx, config); err != nil {
		return fmt.Errorf("starting kube-apiserver: %w", err)
	}
	defer func() { t.kube.Kill() }()
	if _, err := t.kube.Get(ctx, cacher.StatusPath); config.Crowsnest && err != nil || !config.Crowsnest && !apierrors.IsNotFound(err) {
		return fmt.Errorf("the server is not on the right cache: %s gave the error %v", cacher.StatusPath, err)
	}
	if t.Dataset.Shape == dataset.Unstructured {
		if err := t.kube.Define(ctx, t.Dataset.Kind); err != nil {
			return err
		}
	}
	if err := t.awaitFill(); err != nil {
		return err
	}
	if err := t.takeSteps(); err != nil {
		return err
	}
	return t.checkKubeContent(ctx)
}

func (t *trial) kubeConfig() localkube.Config {
	config := localkube.Config{
		Binary: t.APIServer, Etcd: t.Etcd, Crowsnest: t.Contender == report.Crowsnest, Log: os.Stderr,
		Flags: []string{"--etcd-prefix=" + t.Dataset.EtcdPrefix(), "--request-timeout=10m"},
	}
	if t.Dataset.Cluster != "" {
		config.Flags, config.Users = append(config.Flags, cluster.Flags...), cluster.Users(t.Dataset.Objects)
	}
	if t.scenario.limited {
		s := t.sizing()
		config.Env = []string{fmt.Sprint("GOMEMLIMIT=", s.goMemLimit)}
		config.Flags = append(config.Flags, fmt.Sprint("--crowsnest-memory-budget=", s.budget), "--feature-gates=CBORServingAndStorage=true")
	}
	return config
}

// awaitFill makes the server the subject, once it has filled its cache and gone quiet.
func (t *trial) awaitFill() error {
	// Neither cache answers this until it is filled.
	if _, err := t.kube.Await(context.Background(), t.lonePath()+"?resourceVersion=0"); err != nil {
		return err
	}
	t.subject = kubeProcess{t.kube, t.profileLength()}
	return t.settle()
}

// settle waits, for at most ten seconds, until the server has finished what it does in the background.
func (t *trial) settle() error {
	const period, busy = 250 * time.Millisecond, 0.04
	before, err := cpuTime(t.kube.PID)
	for range t.long(10*time.Second) / period {
		time.Sleep(period)
		var now float64
		if now, err = cpuTime(t.kube.PID); err != nil || now-before < busy*period.Seconds() {
			break
		}
		before = now
	}
	return err
}

// checkKubeContent looks at what stamps cannot show: each item of a page must equal a get of it.
// The stored values will not do for that, since the server fills in defaults.
func (t *trial) checkKubeContent(ctx context.Context) error {
	items := min(4*contentSample, t.Dataset.Objects)
	page := &unstructured.UnstructuredList{}
	body, err := t.kube.Get(ctx, t.collectionPath()+"?limit="+strconv.Itoa(items))
	if err == nil {
		err = page.UnmarshalJSON(body)
	}
	if err != nil || len(page.Items) != items {
		return errors.Join(err, fmt.Errorf("a page of %d has %d items", items, len(page.Items)))
	}
	var listed, got []runtime.Object
	for _, item := range page.Items {
		object := &unstructured.Unstructured{}
		body, err := t.kube.Get(ctx, t.Dataset.Path(types.NamespacedName{Namespace: item.GetNamespace(), Name: item.GetName()}))
		if err == nil {
			err = object.UnmarshalJSON(body)
		}
		if err != nil {
			return err
		}
		listed, got = append(listed, &item), append(got, object)
	}
	return sameContent(listed, got)
}

// profileLength is how long a CPU profile of the server lasts, which must be said when it starts.
func (t *trial) profileLength() time.Duration { return max(t.long(10*time.Second), time.Second) }

// kubeProcess reaches into a kube-apiserver through /debug/pprof.
type kubeProcess struct {
	*localkube.Server
	profileLength time.Duration
}

const heapProfile = "/debug/pprof/heap?gc=1"

func (k kubeProcess) pid() int { return k.PID }

func (k kubeProcess) collect() error {
	_, err := k.Get(context.Background(), heapProfile)
	return err
}

func (k kubeProcess) profile(path string) (stop func() error, err error) {
	save := func(target, suffix string) error {
		body, err := k.Get(context.Background(), target)
		if err != nil {
			return err
		}
		return os.WriteFile(path+suffix, body, 0o644)
	}
	done := make(chan error, 1)
	go func() {
		done <- save(fmt.Sprintf("/debug/pprof/profile?seconds=%.0f", k.profileLength.Seconds()), ".cpu.pprof")
	}()
	time.Sleep(100 * time.Millisecond) // The server gives no sign that it has begun.
	return func() error { return errors.Join(<-done, save(heapProfile, ".heap.pprof")) }, nil
}

var memoryStats = regexp.MustCompile(`(?s)# HeapAlloc = (\d+).*# Stack = (\d+)`)

// footprint is what is in use after a collection.
type footprint struct{ heap, stacks float64 }

// footprint collects twice, as liveHeap does.
func (k kubeProcess) footprint() (footprint, error) {
	if err := k.collect(); err != nil {
		return footprint{}, err
	}
	text, err := k.Get(context.Background(), heapProfile+"&debug=1")
	if err != nil {
		return footprint{}, err
	}
	match := memoryStats.FindSubmatch(text)
	if match == nil {
		return footprint{}, errors.New("the heap profile does not give HeapAlloc and Stack")
	}
	heap, err1 := strconv.ParseFloat(string(match[1]), 64)
	stacks, err2 := strconv.ParseFloat(string(match[2]), 64)
	return footprint{heap, stacks}, errors.Join(err1, err2)
}
