package upstream

import (
	"reflect"
	"runtime"
	"slices"
	"strings"
)

// A registry cannot be told plain by its behaviour, which may depend on the user or the moment. But
// whatever could touch a result on its way from storage to the filter has a frame on the stack while
// storage runs. Go eliminates no tail calls, and hides only the wrappers that the compiler writes
// for embedded types. So a type that embeds *registry.Store is plain, and one that declares its own
// List is not, nor is a registry behind a handler of the server's own.

const (
	storePackage    = "k8s.io/apiserver/pkg/registry/generic/registry."
	handlersPackage = "k8s.io/apiserver/pkg/endpoints/handlers."
)

// These are the calls from a handler to storage, innermost first. In k8s.io/apiserver v0.38 each
// returns the result as it is; read them again when that module is upgraded.
var (
	ListCalls = []string{
		storePackage + "(*DryRunnableStorage).GetList",
		storePackage + "(*Store).ListPredicate",
		storePackage + "(*Store).List",
		handlersPackage + "handleList",
	}
	WatchCalls = []string{
		storePackage + "(*DryRunnableStorage).Watch",
		storePackage + "(*Store).WatchPredicate",
		storePackage + "(*Store).Watch",
		handlersPackage + "handleWatch",
	}
)

// routers start the names of the functions that may lead from the filter to a handler. They choose
// the handler and count, and leave the response alone.
var routers = []string{
	"k8s.io/apiserver/pkg/",
	"k8s.io/apiextensions-apiserver/pkg/apiserver.",
	"k8s.io/kube-aggregator/pkg/apiserver.",
	"github.com/emicklei/go-restful/v3.",
	"net/http.",
}

var (
	thisPackage   = reflect.TypeFor[Format]().PkgPath() + "."
	module        = strings.TrimSuffix(thisPackage, "internal/upstream.")
	filterPackage = module + "internal/share."
	cacherPackage = module + "cacher."
)

// IsPlain reports whether storage, which must be the caller, was reached from the filter of package
// share through routers and exactly the calls.
func IsPlain(calls []string) bool { return isPlain(callStack(), calls) }

// InListHandler reports whether the caller runs within the handler of a registry's list.
func InListHandler() bool { return slices.Contains(callStack(), ListCalls[len(ListCalls)-1]) }

// OpensWatch reports whether the caller runs within the handler of a watch, before that has begun to serve it.
func OpensWatch() bool {
	stack := callStack()
	at := slices.Index(stack, WatchCalls[len(WatchCalls)-1])
	return at > 0 && !strings.HasPrefix(stack[at-1], handlersPackage)
}

// finalizer deletes the objects of a definition that is being deleted. It lists them all to learn their
// namespaces, has each namespace's deleted by name, and drops the result.
const finalizer = "k8s.io/apiextensions-apiserver/pkg/controller/finalizer.(*CRDFinalizer).deleteInstances"

// NeedsOnlyNames reports whether nobody reads more of the list that storage, which must be the caller, returns.
func NeedsOnlyNames() bool {
	stack := skip(callStack(), thisPackage, cacherPackage, storePackage)
	return len(stack) > 0 && strings.HasPrefix(stack[0], finalizer)
}

// isPlain reports whether a stack, innermost function first, is storage, exactly the calls, routers, and the filter.
func isPlain(stack, calls []string) bool { return passesOnly(stack, calls, routers) }

func passesOnly(stack, calls, routers []string) bool {
	stack = skip(stack, thisPackage, filterPackage, cacherPackage)
	if len(stack) < len(calls) || !slices.Equal(stack[:len(calls)], calls) {
		return false
	}
	stack = skip(skip(stack[len(calls):], routers...), thisPackage)
	return len(stack) > 0 && strings.HasPrefix(stack[0], filterPackage)
}

// skip drops the leading functions that have one of the prefixes.
func skip(stack []string, prefixes ...string) []string {
	for len(stack) > 0 && slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(stack[0], prefix) }) {
		stack = stack[1:]
	}
	return stack
}

// maxDepth is about twice the distance from storage to the filter in a kube-apiserver.
const maxDepth = 64

// callStack returns the names of the innermost functions that have called it.
func callStack() []string {
	var counters [maxDepth]uintptr
	frames := runtime.CallersFrames(counters[:runtime.Callers(2, counters[:])])
	names := make([]string, 0, maxDepth)
	for more := true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		names = append(names, frame.Function)
	}
	return names
}

// nearDepth covers a call that reaches a context's Value through a few others that wrap it.
const nearDepth = 8

// calledNearBy is much cheaper than callStack, and reports whether the function is among those just before the caller.
func calledNearBy(function string) bool {
	var counters [nearDepth]uintptr
	return slices.ContainsFunc(counters[:runtime.Callers(3, counters[:])], func(next uintptr) bool {
		return runtime.FuncForPC(next-1).Name() == function
	})
}
