package check

import (
	"bytes"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// tailLen exceeds the length of a bookmark in every format.
const tailLen = 512

// A Scanner tallies the stamps of a byte stream, wherever its writes are cut.
type Scanner struct {
	Tally Tally
	tail  []byte
}

func (s *Scanner) Write(p []byte) (int, error) {
	// Neither side of the seam is long enough to hold a whole stamp, so none is counted twice.
	var buffer [2 * stampLen]byte
	seam := append(buffer[:0], last(s.tail, stampLen-1)...)
	s.scan(append(seam, p[:min(len(p), stampLen-1)]...))
	s.scan(p)

	kept := last(p, tailLen)
	s.tail = append(append(s.tail[:0], last(s.tail, tailLen-len(kept))...), kept...)
	return len(p), nil
}

// Tail returns the last few hundred bytes.
func (s *Scanner) Tail() []byte { return s.tail }

// Synced reports whether the stream so far ends with the bookmark that closes initial events.
func (s *Scanner) Synced() bool { return EndsInitialEvents(s.tail) }

// EndsInitialEvents reports whether data holds the bookmark that closes initial events.
func EndsInitialEvents(data []byte) bool {
	return bytes.Contains(data, []byte(metav1.InitialEventsAnnotationKey))
}

func (s *Scanner) scan(data []byte) {
	for stamp, rest, found := Cut(data); found; stamp, rest, found = Cut(rest) {
		s.Tally.Add(stamp)
	}
}

func last(data []byte, n int) []byte { return data[max(len(data)-n, 0):] }
