package smoke

import (
	"os/exec"
	"strings"
	"testing"
)

func TestCommandLine(t *testing.T) {
	// Every case ends before the server would listen.
	loopback := []string{"--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--cert-dir=" + t.TempDir()}
	for _, tc := range []struct {
		arg   string
		fails bool
		want  []string
	}{
		{"--help", false, []string{"Crowsnest flags:", "--crowsnest-memory-budget", "--etcd-servers", "--feature-gates", "--kubelet-timeout", "--version"}},
		{"--version", false, []string{"Kubernetes v1.38.", "+crowsnest.v"}},
		{"--crowsnest-max-watchers=0", true, []string{"--crowsnest-max-watchers must be at least 1", "--etcd-servers must be specified"}},
		{"--feature-gates=NoSuchGate=true", true, []string{"NoSuchGate"}},
		{"false", true, []string{`"false"`}},
	} {
		out, err := exec.CommandContext(t.Context(), binary, append(loopback, tc.arg)...).CombinedOutput()
		if (err != nil) != tc.fails {
			t.Errorf("%s: got error %v, want failure: %t\n%s", tc.arg, err, tc.fails, out)
		}
		for _, want := range tc.want {
			if !strings.Contains(string(out), want) {
				t.Errorf("%s: the output lacks %q:\n%s", tc.arg, want, out[max(len(out)-2000, 0):])
			}
		}
	}
}
