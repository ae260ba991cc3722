// Package controllerruntime runs a controller-runtime reconciler on package informer. It is a module of its own, so
// that the library does not require controller-runtime. Run it with "make controller-runtime-test".
package controllerruntime
