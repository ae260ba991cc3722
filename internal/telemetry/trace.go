// Package telemetry holds Crowsnest's metrics and tracing.
package telemetry

import (
	"context"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/audit"
	"k8s.io/component-base/tracing"
)

// slowRequest is how long a span may take before it is logged.
const slowRequest = 500 * time.Millisecond

// Trace starts a span for one storage request, and returns the function that ends it.
func Trace(ctx context.Context, name string, resource schema.GroupResource, key string) (context.Context, func()) {
	ctx, span := tracing.Start(ctx, name,
		attribute.String("group", resource.Group),
		attribute.String("resource", resource.Resource),
		attribute.String("key", key),
		attribute.String("audit-id", audit.GetAuditIDTruncated(ctx)))
	return ctx, func() { span.End(slowRequest) }
}
