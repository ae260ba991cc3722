// Package check tells whether a response held exactly the objects that it should have, at a cost
// small enough to pay inside a measurement.
//
// Every object carries a stamp in an annotation. A stamp is the same text in every wire format, so
// it can be found without decoding, and has a fixed width, so it can be replaced without encoding.
package check

import (
	"bytes"
	"fmt"
)

const (
	marker      = "~stamp~"
	indexDigits = 6
	timeDigits  = 16
	stampLen    = len(marker) + indexDigits + timeDigits
)

// A Stamp names one version of one object.
type Stamp struct {
	// Index is the object's number in its dataset.
	Index int
	// Written is when the version was sent to be stored, in Unix nanoseconds.
	Written int64
}

func (s Stamp) String() string {
	return fmt.Sprintf("%s%0*x%0*x", marker, indexDigits, s.Index, timeDigits, s.Written)
}

// Replace overwrites the stamp in an encoded object, which must have one.
func (s Stamp) Replace(encoded []byte) {
	copy(encoded[bytes.Index(encoded, []byte(marker)):], s.String())
}

// Cut returns the first whole stamp in data, and what follows it.
func Cut(data []byte) (s Stamp, rest []byte, found bool) {
	at := bytes.Index(data, []byte(marker))
	if at < 0 || len(data)-at < stampLen {
		return Stamp{}, nil, false
	}
	digits := data[at+len(marker) : at+stampLen]
	return Stamp{Index: int(hex(digits[:indexDigits])), Written: hex(digits[indexDigits:])}, data[at+stampLen:], true
}

// hex does not validate: a damaged digit gives a stamp that no tally expects.
func hex(digits []byte) (n int64) {
	for _, c := range digits {
		if c >= 'a' {
			c -= 'a' - '0' - 10
		}
		n = n<<4 + int64(c-'0')
	}
	return n
}
