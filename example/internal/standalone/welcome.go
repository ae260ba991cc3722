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
	kubectl := "kubectl --kubeconfig " + shellWord(a.Kubeconfig)
	curl := "curl -sSN --cacert " + shellWord(a.CertFile) + " -H " + shellWord("@"+a.HeaderFile)
	return fmt.Sprintf(`
Serving on %[1]s. Press Ctrl-C to stop.

Open the live page, past the browser's warning about the self-signed certificate:

  %[6]s

Watch the snapshot, the bookmark that ends it, and then live events, with either of:

  %[2]s %[4]s

  %[3]s get --raw %[5]s

Cause an event from another terminal, and see the ships as a table:

  %[3]s annotate ships --all --overwrite seen="$(date)"
  %[3]s get ships

`, a.URL, curl, kubectl, shellWord(a.URL+watch), shellWord(watch), a.Page.Link())
}

var plainWord = regexp.MustCompile(`^[\w@./:-]+$`)

// shellWord quotes s for a POSIX shell where that is needed.
func shellWord(s string) string {
	if plainWord.MatchString(s) {
		return s
	}
	return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'"
}
