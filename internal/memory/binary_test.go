package memory

import (
	"testing"

	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestOnlyTheExecutablesRangesCount(t *testing.T) {
	const maps = `00400000-00403000 r-xp 00000000 08:01 11    /bin/api server
00403000-00405000 r--p 00003000 08:01 11    /bin/api server (deleted)
00405000-00409000 rw-p 00000000 00:00 0
7f0000000000-7f0000100000 r--s 00000000 08:01 12    /usr/bin/api server
`
	expect.Equal(t, "bytes", mappedBytes(maps, "/bin/api server"), 0x5000)
}
