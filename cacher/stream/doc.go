// Package stream serves watches of several resources as one stream of Server-Sent Events.
//
// Two lines add it to a server whose storage is Crowsnest's:
//
//	config.LongRunningFunc = stream.LongRunning(config.LongRunningFunc) // before the server is made
//	err := stream.Install(server, stream.Config{}, &apiGroupInfo)
//
// # Request
//
// Each "resource" parameter is the URL of a collection, as for a normal watch, with an optional
// labelSelector, fieldSelector and resourceVersion in its own query. The user must be allowed to
// watch each one.
//
// # Events
//
// Each event's data is a JSON object with a "type", the "resource" path, and its "index" in the
// request. A resource without a resourceVersion starts with ADDED events and SYNCED. ADDED,
// MODIFIED and DELETED carry the "object" as a normal watch does. SYNCED and BOOKMARK carry a
// "resourceVersion". RESET withdraws all that was sent of a resource, and a snapshot follows. ERROR
// carries a Status as its "object"; the server keeps trying, and the other resources go on.
//
// Every event has an id. A request that returns it as Last-Event-ID, to any replica, goes on from
// exactly there: nothing is lost or repeated, other than after a RESET. An id has a digest of the
// resource at its revision, and one that the server cannot match gets a RESET.
package stream
