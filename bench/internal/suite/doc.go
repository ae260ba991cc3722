// Package suite runs the benchmark in three kinds of process, all from one executable.
//
// The driver (Run) starts etcd, loads the datasets, and then starts one contender process at a
// time. That process runs one scenario: it opens a store and takes its steps in order, measuring
// itself. In a whole-server scenario it starts crowsnest-apiserver instead, and measures that. What
// must not count against the subject, such as writing to etcd or being a client on a socket, it
// asks of the driver, through the methods of Outside.
//
// To add a row, write a step and list it in scenarios.go.
package suite
