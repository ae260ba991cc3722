package cluster

import (
	"errors"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestAWatchIsHeldToWhatWasWritten(t *testing.T) {
	for name, r := range map[string]*reader{
		"right": {revisions: []int64{3, 5}}, "dropped": {revisions: []int64{3}}, "doubled": {revisions: []int64{3, 5, 5}},
		"reordered": {revisions: []int64{5, 3}}, "another's": {revisions: []int64{3, 4, 5}}, "ended": {revisions: []int64{3, 5}, ended: errors.New("gone")},
	} {
		r.topic = podsOf(0)
		ws := &watches{readers: []*reader{r}}
		ws.wrote(&metav1.ObjectMeta{ResourceVersion: "5"}, podsOf(0))
		ws.wrote(&metav1.ObjectMeta{ResourceVersion: "4"}, podsOf(1))
		ws.wrote(&metav1.ObjectMeta{ResourceVersion: "3"}, podsOf(0))
		if events, err := ws.check(); (err == nil) != (name == "right") || err == nil && events != 2 {
			t.Errorf("%s: got %d events and the error %v", name, events, err)
		}
	}
}
