// Package smoke tests the built bin/crowsnest-apiserver, and its image, as processes. Run it with "make apiserver-test".
package smoke
