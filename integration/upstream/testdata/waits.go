// This file joins upstream's tests in the scratch copy.

package integration_test

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/discovery"
)

// silenceAfter returns how long to wait for another event.
func silenceAfter(complete bool) time.Duration {
	if complete {
		return 100 * time.Millisecond
	}
	return wait.ForeverTestTimeout
}

// awaitOpenAPIV2 leaves it to the test to fail if the definition never comes.
func awaitOpenAPIV2(ctx context.Context, client discovery.OpenAPISchemaInterface, definition string) {
	_ = wait.PollUntilContextTimeout(ctx, 100*time.Millisecond, wait.ForeverTestTimeout, true, func(context.Context) (bool, error) {
		published, _ := client.OpenAPISchema()
		for _, schema := range published.GetDefinitions().GetAdditionalProperties() {
			if schema.Name == definition {
				return true, nil
			}
		}
		return false, nil
	})
}
