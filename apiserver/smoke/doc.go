// Package smoke tests the built bin/crowsnest-apiserver as a process. Run it with "make apiserver-test".
package smoke
