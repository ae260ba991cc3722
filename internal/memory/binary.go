package memory

import (
	"fmt"
	"os"
	"strings"
	"sync"
)

// kubeAPIServerBytes is the guide's figure for the mapped binary. It stands in where the system does not tell.
const kubeAPIServerBytes = 110_000_000

// binaryBytes is not the file's size, of which a third may be symbols that are never mapped.
var binaryBytes = sync.OnceValue(func() int64 {
	path, pathErr := os.Executable()
	maps, mapsErr := os.ReadFile("/proc/self/maps")
	if bytes := mappedBytes(string(maps), path); pathErr == nil && mapsErr == nil && bytes > 0 {
		return bytes
	}
	return kubeAPIServerBytes
})

// mappedBytes adds up a file's ranges in the text of /proc/self/maps.
func mappedBytes(maps, path string) (bytes int64) {
	for line := range strings.SplitSeq(maps, "\n") {
		if !strings.HasSuffix(strings.TrimSuffix(line, " (deleted)"), " "+path) {
			continue
		}
		var start, end uint64
		if _, err := fmt.Sscanf(line, "%x-%x", &start, &end); err == nil {
			bytes += int64(end - start)
		}
	}
	return bytes
}
