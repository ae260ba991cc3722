package conn

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestWhichClustersAreTrusted(t *testing.T) {
	safe, old, away := memberStatus{version: "3.7.5"}, memberStatus{version: "3.4.23"}, memberStatus{err: rpctypes.ErrPermissionDenied}
	for want, clusters := range map[string][]map[string]memberStatus{
		"<nil>":              {{"a": safe}, {"a": away, "b": safe}, {"a": safe, "b": away}},
		"b runs etcd 3.4.23": {{"a": safe, "b": old}, {"a": away, "b": old, "c": safe}},
		"permission denied":  {{"a": away, "b": away}},
	} {
		for _, members := range clusters {
			expect.Contains(t, fmt.Sprint("the verdict on ", members), fmt.Sprint(judgeVersions(members)), want)
		}
	}
}

func TestADeniedCallIsRarelyRepeated(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), recheckInterval+time.Minute)
		defer cancel()
		v, calls := newDialectState(), 0
		v.checkVersions(ctx, []string{"a"}, func(context.Context, string) (*clientv3.StatusResponse, error) {
			calls++
			return nil, rpctypes.ErrPermissionDenied
		})
		<-v.versionKnown
		expect.Equal(t, "calls", calls, 2)
		expect.Equal(t, "trust in requested and periodic progress", [2]bool{v.get().trusts(false), v.get().trusts(true)}, [2]bool{false, true})
	})
}

func TestWhichReleasesHaveSafeProgress(t *testing.T) {
	for release, want := range map[string]bool{
		"3.3.27": false, "3.4.23": false, "3.4.31": true, "3.5.12": false, "3.5.13": true, "3.6.0": true, "3.7.5": true, "4.0.0": true, "kine": false,
	} {
		if got := progressIsSafe(release); got != want {
			t.Errorf("%s: got %t", release, got)
		}
	}
}
