// Package share takes HTTP lists and watches from storage to the socket, in bounded memory. The API
// server still validates, negotiates and encodes; it just encodes a batch at a time, and nothing twice
// that package encoded can keep.
//
// [Filter] is the innermost handler of the server's chain. It puts an exchange into the context of
// each list and watch, and passes the request on. When the request reaches storage, its [Resource]
// decides (decide.go) whether to take it. If not, the server answers as it would without the filter,
// once the request has drawn the memory for that (loan.go).
//
// # A list
//
//	Filter → registry → TakeList: keeps the entries, and leaves the list empty
//	       ← the server encodes the empty list: that is the envelope (listwriter.go)
//	       → objects without bytes go down again, a batch at a time (batch.go)
//	       → the envelope is written around the items (list.go)
//
// Compact JSON and protobuf are kept (part.go). Other formats are written and dropped, except that the
// rows of a Table get their metadata from what is kept (table.go).
//
// # A watch
//
// The initial events go through the watcher's channel in stages (watch.go). The server's handler
// offers its encoder to each, which writes its events straight to the response. The
// handler writes all later events itself, and for a gzip client they join the same member (watchwriter.go).
// It does so on a small stack of its own, once the routers have returned (openwatch.go), and ends while the
// watch is quiet (suspend.go).
//
// # Why that is safe
//
// Storage selects the objects for each request as ever, so only their encoding is shared. That is
// right if nothing between storage and the filter looks at what passes, which the call stack
// proves for each request (package upstream). Bytes are filed under a format that determines the
// encoder completely, and a sample of them is compared with the encoder's.
package share
