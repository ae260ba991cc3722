// Package compact holds decoded API objects as pointer-free bytes, from which
// exactly the same object is rebuilt without a codec, transformer or webhook.
//
// The packed bytes mirror the memory of the running binary, unexported fields
// included, and never leave the process. They therefore have no version, and the
// decoder trusts them.
//
// # Images
//
// A plan, compiled once per type, lists the type's fields with nested structs
// flattened. A value is written as its non-zero fields, each preceded by its
// distance from the one before. All numbers are varints, and maps are sorted.
// The tree of an unstructured object describes itself with a tag per value.
// The result is the object's image.
//
// # Differences
//
// An image is stored as a patch from an earlier version of the object, as a
// delta from a base, which is the image of a sibling, or by itself. The parent
// of a patch is never a patch and a base has no parent, so a read takes at most
// three steps. It expands the image into scratch space and decodes that. The
// strings of the result point into the base or the delta wherever they lie
// there in one piece, so unpacked siblings share most of their text.
//
// Follow an object through packer.go, encode.go, bases.go and delta.go, and
// back through expand.go and decode.go.
//
// # Counting
//
// The collector frees a [Packed]; [Packer.Hold] and [Packer.Release] only count.
// They tell what a set of objects takes, with each shared part counted once.
//
// # Exactness
//
// A rebuilt object is reflect.DeepEqual to the original, and also agrees with
// it on nil against empty, on dynamic types and on the bits of floats. As with
// DeepCopyObject, two references to one value become two values. An object that
// packing cannot express is kept decoded and deep-copied on demand: one that
// holds a func, a channel, a complex number, an interface with anything but a
// JSON value, an unexported pointer (its identity may matter), a time zone other
// than UTC and Local, or a cycle. So is one with a typed map of more than
// [MaxMapLen] entries.
//
// A [Packer] unpacks and compares a sample of its objects. After a mismatch it
// keeps all further objects as they are.
//
// # Use of unsafe
//
// The encoder and decoder reach fields by the offsets that reflect reports, and
// view each as a type of the same layout: a named string as string, any slice
// as its header, a map with a named string key as one with a string key. Memory
// that holds pointers is always allocated with that layout and written through
// pointer types, so the collector sees all that it would in ordinary code.
package compact
