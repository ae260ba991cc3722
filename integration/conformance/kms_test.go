package conformance

import (
	"fmt"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/crowsnest"
)

// A KMS plugin fails with the same gRPC codes on which a range stream is finished in pages.
func TestAKMSErrorIsNotTakenForABrokenStream(t *testing.T) {
	t.Parallel()
	pods := testenv.Pods(testenv.StartEtcd(t).Transport())
	transformer := testenv.NewTransformer(testenv.Encryption(t, "k"))
	pods.Config.Transformer = transformer
	store := crowsnest.OpenUncached(t, pods, nil)
	for _, pod := range testenv.ManyPods("ns", 30, 0) {
		store.MustCreate(t, pod)
	}
	for _, code := range []codes.Code{codes.Unavailable, codes.ResourceExhausted, codes.Unimplemented} {
		transformer.BeforeRead(func(key string) error {
			if strings.HasSuffix(key, "22") {
				return fmt.Errorf("decrypting the key: %w", status.Error(code, "plugin"))
			}
			return nil
		})
		state, _, err := store.MustWatch(t, testenv.Query{InitialEvents: new(true), Bookmarks: true}).Initial()
		if err == nil || !strings.Contains(err.Error(), "00022") {
			t.Errorf("%v: %d initial events ended with %v, want an error that names the key", code, len(state), err)
		}
	}
}
