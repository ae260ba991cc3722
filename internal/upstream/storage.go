package upstream

import (
	"reflect"
	goruntime "runtime"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/registry/generic"
)

// These are the stock cacher's, so that a configuration is valid, and a client succeeds, on both or on neither.
const (
	MinHistoryEvents     = 100
	DefaultHistoryEvents = 100 * 1024
	// FreshnessTimeout is how long a read waits for the cache to reach a revision.
	FreshnessTimeout = 3 * time.Second
	// DecodePatience is how long a value that fails to decrypt or decode is retried.
	DecodePatience = 30 * time.Second
)

// IsUncached reports whether a getter chose the decorator to turn caching off. The flags that do so
// leave no other trace.
func IsUncached(decorator generic.StorageDecorator) bool {
	return reflect.ValueOf(decorator).Pointer() == reflect.ValueOf(generic.UndecoratedStorage).Pointer()
}

// ForeignName returns the name of a decorator that is neither upstream's nor Crowsnest's, and otherwise "".
func ForeignName(decorator generic.StorageDecorator) string {
	if decorator == nil || IsUncached(decorator) {
		return ""
	}
	// Inlining puts a caller's name in front of a closure's.
	name := goruntime.FuncForPC(reflect.ValueOf(decorator).Pointer()).Name()
	if strings.Contains(name, ".StorageWithCacher.func") || strings.HasPrefix(name, cacherPackage) {
		return ""
	}
	return name
}

// IsCustom reports whether a resource's objects are those of a definition that can change at any time.
func IsCustom(example runtime.Object) bool {
	_, custom := example.(runtime.Unstructured)
	return custom
}

// ReplacedStorageLifetime outlasts the storage of a custom resource whose definition has changed, which
// the server keeps for up to twice its request timeout. That is a minute by default.
func ReplacedStorageLifetime(requestTimeout time.Duration) time.Duration {
	return 2*max(time.Minute, requestTimeout) + 10*time.Second
}
