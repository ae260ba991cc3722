package gzipjoin

import "hash/crc32"

// A CRC-32 is a polynomial over GF(2), with the coefficient of x⁰ in its highest bit. The checksum
// of a followed by b is crc(a)·x^(8·len(b)) + crc(b), modulo the generator.
const (
	one     = 1 << 31
	oneByte = one >> 8 // x⁸
)

func multiply(a, b uint32) (product uint32) {
	for ; a != 0; a <<= 1 {
		if a&one != 0 {
			product ^= b
		}
		b = b>>1 ^ b&1*crc32.IEEE
	}
	return product
}

// shiftBy returns x^(8·n).
func shiftBy(n int) uint32 {
	power := uint32(one)
	for square := uint32(oneByte); n > 0; n, square = n>>1, multiply(square, square) {
		if n&1 != 0 {
			power = multiply(power, square)
		}
	}
	return power
}
