// Package robustness checks the guarantees of docs/guarantees.md under faults. It holds only tests.
//
// Two replicas serve a three-member etcd. In a round, seeded clients read, write and watch while
// seeded faults strike, and everything that they see is recorded in a history. A watch on etcd
// itself records the truth beside it, in a ledger. Then one checker per guarantee compares the two.
//
// A seed fixes each client's choices and the order of the faults, but not how they interleave, so
// repeating one makes a failure likely and not certain.
package robustness
