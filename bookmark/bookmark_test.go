package bookmark

import (
	"fmt"
	"slices"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
)

func TestSchedule(t *testing.T) {
	start := time.Unix(1000, 0)
	at := func(seconds int) time.Time { return start.Add(time.Duration(seconds) * time.Second) }
	for name, c := range map[string]struct {
		deadline  time.Time
		busyUntil int
		want      []int
	}{
		"no deadline":                   {want: []int{60, 120, 180}},
		"a last one before the timeout": {deadline: at(100), want: []int{60, 98}},
		"a short watch":                 {deadline: at(5), want: []int{3}},
		"too short for a last one":      {deadline: at(2)},
		"a full channel only postpones": {busyUntil: 65, want: []int{65, 125, 185}},
	} {
		t.Run(name, func(t *testing.T) {
			s := NewSchedule[string](time.Minute)
			s.Add("w", start, c.deadline)
			s.Add("gone", start, c.deadline)
			s.Remove("gone")
			var got []int
			for now := 0; now < 200 && !at(now).Equal(c.deadline); now++ {
				s.Offer(at(now), func(string) bool {
					if now >= c.busyUntil {
						got = append(got, now)
					}
					return now >= c.busyUntil
				})
			}
			if !slices.Equal(got, c.want) {
				t.Errorf("bookmarks at %v, want %v", got, c.want)
			}
		})
	}
}

func TestAnObjectWithoutMetadataGivesAnError(t *testing.T) {
	for _, event := range []watch.Event{At(&metav1.Status{}, 7), InitialEventsEnd(&metav1.Status{}, 7)} {
		if status, _ := event.Object.(*metav1.Status); event.Type != watch.Error || status.Code != 500 {
			t.Errorf("got %v", event)
		}
	}
}

func ExampleInitialEventsEnd() {
	empty := &metav1.PartialObjectMetadata{}
	event := InitialEventsEnd(empty, 42)
	fmt.Println(event.Type, empty.ResourceVersion, empty.Annotations)
	// Output: BOOKMARK 42 map[k8s.io/initial-events-end:true]
}

func TestADelayedRevisionIsOldEnough(t *testing.T) {
	const length = 160
	start, d := time.Now(), NewDelay(length*time.Second)
	for second := int64(1); second < 1000; second++ {
		now := start.Add(time.Duration(second) * time.Second)
		if got := d.Revision(now, second); got > max(0, second-length) || got < second-length-length/delaySamples {
			t.Fatalf("at revision %d: %d", second, got)
		}
		if got := NewDelay(0).Revision(now, second); got != second {
			t.Fatalf("without a delay, at revision %d: %d", second, got)
		}
	}
}
