// Package compact holds decoded API objects as pointer-free bytes, from which
// exactly the same object is rebuilt without a codec, transformer or webhook.
//
// The form mirrors the memory of the running binary, unexported fields
// included, and never leaves the process. It therefore has no version, and the
// decoder trusts it.
//
// # Format
//
// A plan, compiled once per type, lists the type's fields with nested structs
// flattened. A value is written as its non-zero fields, each preceded by its
// distance from the one before. All numbers are varints. The tree of an
// unstructured object describes itself with a tag per value.
//
// A string is either a literal, which the rebuilt object points into, or an
// index into a table of the strings that the objects of one resource share.
// Large payloads are compressed when that pays.
//
// # Exactness
//
// A rebuilt object is reflect.DeepEqual to the original, and also agrees with
// it on nil against empty, on dynamic types and on the bits of floats. As with
// DeepCopyObject, two references to one value become two values. An object that
// the form cannot express is kept as it is and deep-copied on demand: one that
// holds a func, a channel, a complex number, an interface with anything but a
// JSON value, an unexported pointer (its identity may matter), a time zone other
// than UTC and Local, or a cycle.
//
// # Use of unsafe
//
// The encoder and decoder reach fields by the offsets that reflect reports, and
// view each as a type of the same layout: a named string as string, any slice
// as its header, a map with a named string key as one with a string key. Memory
// that holds pointers is always allocated with that layout and written through
// pointer types, so the collector sees all that it would in ordinary code.
package compact
