package clients

import (
	"strconv"
	"strings"
)

// maxText is the bytes that are kept of a name or a user agent. It fits any service account's
// namespace, and most of its name.
const maxText = 160

func cut(s string) string { return s[:min(len(s), maxText)] }

// Printable writes as Go escapes whatever a terminal or a log would not show as it is: control
// characters, changes of writing direction, invalid UTF-8, and the backslash itself.
func Printable(s string) string {
	quoted := strconv.Quote(s)
	return strings.ReplaceAll(quoted[1:len(quoted)-1], `\"`, `"`)
}
