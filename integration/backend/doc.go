// Package backend tests the cache over a store in memory, which can be made to break its contract.
package backend
