package standalone

import (
	"fmt"
	"regexp"
	"strings"

	"github.com/crowsnest/crowsnest/example/api/v1alpha1"
)

// Welcome returns what a new user needs to know, with commands to paste into a shell.
func (a *Access) Welcome() string {
	watch := "/apis/" + v1alpha1.GroupVersion.String() +
		"/ships?watch=true&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true"
	return fmt.Sprintf(`
Serving on %[1]s. Press Ctrl-C to stop.

Open the live page, past the browser's warning about the self-signed certificate:

  %[5]s

Watch the snapshot, the bookmark that ends it, and then live events, with either of:

  %[2]s

  %[3]s get --raw %[4]s

Cause an event from another terminal, and see the ships as a table:

  %[3]s annotate ships --all --overwrite seen="$(date)"
  %[3]s get ships

`, a.URL, a.Curl(watch), a.Kubectl(), shellWord(watch), a.Page.Link())
}

// Kubectl returns the start of a shell command that runs kubectl as the user.
func (a *Access) Kubectl() string { return "kubectl --kubeconfig " + shellWord(a.Kubeconfig) }

// Curl returns a shell command that gets a path as the user.
func (a *Access) Curl(path string) string {
	return "curl -sSN --cacert " + shellWord(a.CertFile) + " -H " + shellWord("@"+a.HeaderFile) + " " + shellWord(a.URL+path)
}

var plainWord = regexp.MustCompile(`^[\w@./:-]+$`)

// shellWord quotes s for a POSIX shell where that is needed.
func shellWord(s string) string {
	if plainWord.MatchString(s) {
		return s
	}
	return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'"
}
