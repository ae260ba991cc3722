package suite

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http/httptest"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/crowsnest/crowsnest/bench/internal/check"
	"github.com/crowsnest/crowsnest/bench/internal/dataset"
)

// contentSample is how many objects checkContent compares, if there are as many.
const contentSample = 25

// checkComplete watch-lists everything.
func (t *trial) checkComplete() error {
	want, err := t.contents()
	if err != nil {
		return err
	}
	return t.watchList(t.nativeFormat(), want)
}

// checkContent looks at what stamps cannot show. After the measurements it lists and watch-lists a
// sample of the objects in each format, and compares every field with what etcd was given.
func (t *trial) checkContent() error {
	var indexes []int
	var ids []string
	sample := min(contentSample, t.Dataset.Objects)
	for i := range sample {
		indexes = append(indexes, i*t.Dataset.Objects/sample)
		ids = append(ids, strconv.Itoa(indexes[i]))
	}
	var values [][]byte
	if err := t.ask("Values", Writes{Dataset: t.Dataset, Indexes: indexes}, &values); err != nil {
		return err
	}
	want, err := t.decodeAll(values)
	if err != nil {
		return err
	}
	selector := "labelSelector=" + dataset.IDLabel + "+in+(" + strings.Join(ids, ",") + ")"
	for _, format := range slices.Compact([]string{jsonFormat, t.nativeFormat()}) {
		for name, read := range map[string]func(query, format string) ([]runtime.Object, error){"list": t.listed, "watch-list": t.watchListed} {
			got, err := read(selector, format)
			if err == nil {
				err = sameContent(got, want)
			}
			if err != nil {
				return fmt.Errorf("%s as %s: %w", name, format, err)
			}
		}
	}
	return nil
}

func (t *trial) listed(query, format string) ([]runtime.Object, error) {
	recorder := httptest.NewRecorder()
	t.server.ServeHTTP(recorder, t.request(context.Background(), t.collectionPath()+"?"+query, format))
	list := t.server.Store.NewList()
	var decoder runtime.Decoder = t.server.Codec
	if t.Dataset.Shape == dataset.Unstructured {
		decoder = unstructured.UnstructuredJSONScheme
	}
	if err := runtime.DecodeInto(decoder, recorder.Body.Bytes(), list); err != nil {
		return nil, err
	}
	return meta.ExtractList(list)
}

func (t *trial) watchListed(query, format string) ([]runtime.Object, error) {
	frames, err := t.capture("&"+query, format)
	if err != nil {
		return nil, err
	}
	var values [][]byte
	for _, frame := range frames {
		if _, _, isObject := check.Cut(frame); !isObject {
			continue
		}
		var event metav1.WatchEvent
		if format == jsonFormat {
			err = json.Unmarshal(frame, &event)
		} else {
			err = event.Unmarshal(frame)
		}
		if err != nil {
			return nil, err
		}
		if event.Type != string(watch.Added) {
			return nil, fmt.Errorf("an initial event has the type %s", event.Type)
		}
		values = append(values, event.Object.Raw)
	}
	return t.decodeAll(values)
}

// capture returns a copy of each write of a watch-list response.
func (t *trial) capture(query, format string) (frames [][]byte, err error) {
	w := &watcher{initial: true, onFrame: func(p []byte) { frames = append(frames, slices.Clone(p)) }}
	err = w.run(context.Background(), t, watchListQuery+query, format)
	return frames, err
}

func (t *trial) decodeAll(values [][]byte) (objects []runtime.Object, err error) {
	for _, value := range values {
		object := t.server.Store.New()
		if err := runtime.DecodeInto(t.server.Codec, value, object); err != nil {
			return nil, err
		}
		objects = append(objects, object)
	}
	return objects, nil
}

// sameContent ignores order, and the fields that depend on how an object was served.
func sameContent(got, want []runtime.Object) error {
	var byName [2]map[string]map[string]any
	for i, objects := range [][]runtime.Object{got, want} {
		byName[i] = map[string]map[string]any{}
		for _, object := range objects {
			fields, err := runtime.DefaultUnstructuredConverter.ToUnstructured(object)
			if err != nil {
				return err
			}
			delete(fields, "kind")
			delete(fields, "apiVersion")
			unstructured.RemoveNestedField(fields, "metadata", "resourceVersion")
			byName[i][(&unstructured.Unstructured{Object: fields}).GetName()] = fields
		}
	}
	if len(got) != len(want) {
		return fmt.Errorf("got %d objects, want %d", len(got), len(want))
	}
	for name, fields := range byName[1] {
		if !reflect.DeepEqual(byName[0][name], fields) {
			return fmt.Errorf("%s differs from what was stored", name)
		}
	}
	return nil
}
