package suite

import (
	"context"
	"errors"
	"os"
	"regexp"

	"github.com/crowsnest/crowsnest/bench/internal/check"
	"github.com/crowsnest/crowsnest/bench/internal/dataset"
	"github.com/crowsnest/crowsnest/bench/internal/report"
)

func growWatchers(t *trial) error {
	for i, kind := range []struct {
		cpu      func(watchers int) (float64, error)
		watchers int
	}{
		{func(n int) (float64, error) { return t.cpuPerEvent(n, steady) }, 200},
		{t.cpuPerSelectedWrite, 1000},
	} {
		few, err := kind.cpu(kind.watchers)
		if err != nil {
			return err
		}
		many, err := kind.cpu(10 * kind.watchers)
		if err := errors.Join(err, t.recordQuotient(i, report.Seconds, many, few)); err != nil {
			return err
		}
	}
	return nil
}

func growObjects(t *trial) error {
	writes := t.Dataset.Objects / 2
	few, err := t.costsPerItem(writes)
	if err != nil {
		return err
	}
	if err := t.open(times(10)(t.Dataset)); err != nil {
		return err
	}
	many, err := t.costsPerItem(writes)
	for i := 0; i < len(many) && err == nil; i++ {
		err = t.recordQuotient(i, many[i].unit, many[i].value, few[i].value)
	}
	return err
}

type quantity struct {
	value float64
	unit  report.Unit
}

// costsPerItem returns one cost for each row of growObjects.
func (t *trial) costsPerItem(writes int) ([]quantity, error) {
	n := float64(t.Dataset.Objects)
	heap := t.addedHeap()
	watchList, err1 := t.cpuPerWarmRead("watchlist", warmth{watch: true, format: jsonFormat})
	list, err2 := t.cpuPerWarmRead("list", warmth{format: jsonFormat})
	page, err3 := t.cpuPerPage()
	match, err4 := t.cpuPerLabelList(dataset.TenLabel, 10)
	write, err5 := t.cpuPerIngestedWrite(writes)
	return []quantity{
		{t.fill.cpu / n, report.Seconds}, {heap / n, report.Bytes}, {watchList / n, report.Seconds}, {list / n, report.Seconds},
		{page, report.Seconds}, {match, report.Seconds}, {write, report.Seconds},
	}, errors.Join(err1, err2, err3, err4, err5)
}

var continueToken = regexp.MustCompile(`"continue":"([^"]+)"`)

// cpuPerPage pages through the whole collection.
func (t *trial) cpuPerPage() (float64, error) {
	want, err := t.contents()
	if err != nil {
		return 0, err
	}
	var got check.Tally
	pages := 0
	c, err := t.measure("page", func() error {
		for token := ""; ; {
			r, err := t.fetch(t.request(context.Background(), t.collectionPath()+"?limit=500&continue="+token, jsonFormat))
			if err != nil {
				return err
			}
			pages++
			got.Merge(r.Tally)
			match := continueToken.FindSubmatch(r.head)
			if match == nil {
				return got.SameVersions(want)
			}
			token = string(match[1])
		}
	})
	return c.cpu / float64(pages), err
}

func huge(t *trial) error {
	heap := t.addedHeap()
	cpu, err := t.cpuPerSelectedWrite(50_000)
	if err != nil {
		return err
	}
	peak, err := peakRSS(os.Getpid())
	return errors.Join(err, t.record(t.fill.wall, heap, cpu, peak))
}
