package suite

import (
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/crowsnest/crowsnest/bench/internal/check"
	"github.com/crowsnest/crowsnest/bench/internal/client"
	"github.com/crowsnest/crowsnest/bench/internal/dataset"
)

// A warmth is a kind of request that leaves a server warm for the next of its kind.
type warmth struct {
	watch  bool
	format string
}

// A reading is a way to get all objects from a kube-apiserver. By default it asks for gzip.
type reading struct {
	warmth
	query  string
	noGzip bool
}

var (
	jsonList           = reading{warmth: warmth{format: jsonFormat}}
	protobufList       = reading{warmth: warmth{format: protobufFormat}}
	metadataList       = reading{warmth: warmth{format: jsonFormat + ";as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"}}
	tableList          = reading{warmth: warmth{format: jsonFormat + ";as=Table;g=meta.k8s.io;v=v1"}}
	yamlList           = reading{warmth: warmth{format: "application/yaml"}}
	cborList           = reading{warmth: warmth{format: "application/cbor"}}
	protobufOrJSONList = reading{warmth: warmth{format: protobufFormat + "," + jsonFormat}}
	jsonWatchList      = reading{warmth: warmth{watch: true, format: jsonFormat}, query: watchListQuery}
	protobufWatchList  = reading{warmth: warmth{watch: true, format: protobufFormat}, query: watchListQuery}
)

func (r reading) plain() reading {
	r.noGzip = true
	return r
}

func (r reading) paged() reading {
	r.query = "?limit=500"
	return r
}

func (t *trial) kubeServer() client.Server {
	return client.Server{URL: t.kube.URL, Token: t.kube.Token, Certificate: t.kube.Certificate}
}

// clients returns n clients that each read all objects once, and expect them as they are now.
func (t *trial) clients(r reading, n int) (Clients, error) {
	want, err := t.contents()
	request := client.Request{Target: t.collectionPath() + r.query, Accept: r.format, Gzip: !r.noGzip, Watch: r.watch}
	return Clients{Count: n, Server: t.kubeServer(), Requests: []client.Request{request}, Want: []check.Tally{want}}, err
}

// cpuOfOneRound measures n clients at once, one time.
func (t *trial) cpuOfOneRound(r reading, n int) (float64, error) {
	clients, err := t.clients(r, n)
	if err != nil {
		return 0, err
	}
	t.warmed[r.warmth] = true
	c, err := t.measure("", func() error { return t.ask("Read", clients, nil) })
	return c.cpu, err
}

// cpuPerRound repeats the clients' work for a second, or for as long as a profile lasts.
func (t *trial) cpuPerRound(clients Clients) (float64, error) {
	duration := time.Second
	if t.Profiles != "" {
		duration = t.profileLength()
	}
	return t.cpuPerCall(duration, func() error { return t.ask("Read", clients, nil) })
}

// prime makes one such reading, unless the server has already sent all objects in that form.
func (t *trial) prime(r reading) error {
	if t.warmed[r.warmth] {
		return nil
	}
	clients, err := t.clients(r, 1)
	if err != nil {
		return err
	}
	t.warmed[r.warmth] = true
	return t.ask("Read", clients, nil)
}

func kubeFirst(r reading) func(*trial) error {
	return func(t *trial) error {
		cpu, err := t.cpuOfOneRound(r, 1)
		return errors.Join(err, t.record(cpu))
	}
}

func kubeRepeated(r reading, n int) func(*trial) error {
	return func(t *trial) error {
		clients, err := t.clients(r, n)
		if err != nil {
			return err
		}
		if err := t.prime(r); err != nil {
			return err
		}
		cpu, err := t.cpuPerRound(clients)
		return errors.Join(err, t.record(cpu))
	}
}

// kubeChanged leaves the ingestion of the changes out of the measurement.
func kubeChanged(t *trial) error {
	if err := t.prime(jsonList); err != nil {
		return err
	}
	changed := rand.New(rand.NewPCG(uint64(t.Repetition), 0)).Perm(t.Dataset.Objects)[:max(t.Dataset.Objects/100, 1)]
	if err := t.ask("Write", Writes{Dataset: t.Dataset, Indexes: changed}, nil); err != nil {
		return err
	}
	if err := t.settle(); err != nil {
		return err
	}
	return kubeFirst(jsonList)(t)
}

// kubeByNode lists at resource version 0, as a kubelet does, so that no wait for etcd is part of it.
func kubeByNode(t *trial) error {
	stamps, err := t.stamps()
	if err != nil {
		return err
	}
	clients := Clients{Count: 1, Server: t.kubeServer()}
	for node, onNode := range slices.Collect(slices.Chunk(stamps[:min(len(stamps), 100*dataset.PerNode)], dataset.PerNode)) {
		target := t.collectionPath() + "?resourceVersion=0&fieldSelector=spec.nodeName%3D" + dataset.NodeName(node)
		clients.Requests = append(clients.Requests, client.Request{Target: target, Accept: jsonFormat, Gzip: true})
		clients.Want = append(clients.Want, check.TallyOf(onNode...))
	}
	if err := t.prime(jsonList); err != nil {
		return err
	}
	if err := t.ask("Read", clients, nil); err != nil {
		return err
	}
	cpu, err := t.cpuPerRound(clients)
	return errors.Join(err, t.record(cpu/float64(len(clients.Requests))))
}

func kubeGets(t *trial) error {
	stamps, err := t.stamps()
	if err != nil {
		return err
	}
	paths, err := t.objectPaths(sequence(min(len(stamps), 500), len(stamps))...)
	if err != nil {
		return err
	}
	clients := Clients{Count: 1, Server: t.kubeServer()}
	for i, path := range paths {
		clients.Requests = append(clients.Requests, client.Request{Target: path, Accept: jsonFormat, Gzip: true})
		clients.Want = append(clients.Want, check.TallyOf(stamps[i]))
	}
	// It takes some seconds to include a fair share of collections.
	cpu, err := t.cpuPerCall(5*time.Second, func() error { return t.ask("Read", clients, nil) })
	return errors.Join(err, t.record(cpu/float64(len(paths))))
}

func kubeLive(t *trial) error {
	cpu, err := t.cpuPerLiveEvent(t.paced(100, steady/2, 1), 0)
	return errors.Join(err, t.record(cpu))
}

// kubeQuiet measures the first event of watches that have had time to be suspended.
func kubeQuiet(t *trial) error {
	const rounds = 5
	var mean float64
	for range rounds {
		cpu, err := t.cpuPerLiveEvent(Writes{Indexes: []int{0}}, t.long(time.Second))
		if err != nil {
			return err
		}
		mean += cpu / rounds
	}
	return t.record(mean)
}

// cpuPerLiveEvent watches the namespace of one object, so that the initial events cost little.
func (t *trial) cpuPerLiveEvent(writes Writes, quiet time.Duration) (_ float64, err error) {
	writes.Dataset = t.Dataset
	request := client.Request{Target: t.lonePath() + watchListQuery, Accept: jsonFormat, Gzip: true, Watch: true}
	crowd := Followers{Count: t.many(400), Server: t.kubeServer(), Request: request, Events: len(writes.Indexes)}
	if err := t.ask("Follow", crowd, nil); err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, t.ask("Leave", None(false), nil)) }()
	time.Sleep(quiet)
	c, err := t.measure("", func() error { return t.ask("Deliver", writes, nil) })
	return c.cpu / float64(crowd.Count*crowd.Events), err
}

func kubeHeap(t *trial) error {
	inUse, err := kubeProcess{Server: t.kube}.footprint()
	if err == nil && t.Profiles != "" {
		_, err = t.measure("", func() error { return nil })
	}
	return errors.Join(err, t.record(inUse.heap))
}

func kubePeak(t *trial) error {
	peak, err := peakRSS(t.kube.PID)
	return errors.Join(err, t.record(peak))
}
