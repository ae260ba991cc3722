package testenv

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"sync"
	"testing"

	"go.etcd.io/etcd/api/v3/version"
	utilversion "k8s.io/apimachinery/pkg/util/version"

	"github.com/crowsnest/crowsnest/internal/expect"
)

var etcdVersion = sync.OnceValues(func() (*utilversion.Version, error) {
	binary := os.Getenv(etcdBinaryEnv)
	if binary == "" {
		return utilversion.ParseGeneric(version.Version)
	}
	out, err := exec.Command(binary, "--version").Output()
	if err != nil {
		return nil, fmt.Errorf("%s=%s: %w", etcdBinaryEnv, binary, err)
	}
	var number string
	if _, err := fmt.Sscanf(string(out), "etcd Version: %s", &number); err != nil {
		return nil, fmt.Errorf("%s=%s does not look like etcd: it printed %q", etcdBinaryEnv, binary, out)
	}
	return utilversion.ParseGeneric(number)
})

// EtcdVersion returns the version of the servers that StartEtcd starts.
func EtcdVersion(t testing.TB) *utilversion.Version {
	t.Helper()
	v, err := etcdVersion()
	expect.NoError(t, err)
	return v
}

func (m *Member) launchExternal(binary string) {
	e := m.cluster
	e.t.Helper()
	heartbeat, election := e.timing()
	args := []string{
		"--name=" + m.name,
		"--data-dir=" + m.dir,
		"--listen-client-urls=" + m.Endpoint(),
		"--advertise-client-urls=" + m.Endpoint(),
		"--listen-peer-urls=" + m.peerURL(),
		"--initial-advertise-peer-urls=" + m.peerURL(),
		"--initial-cluster=" + e.initialCluster(),
		"--initial-cluster-token=" + e.token,
		fmt.Sprint("--heartbeat-interval=", heartbeat),
		fmt.Sprint("--election-timeout=", election),
		"--unsafe-no-fsync",
		"--enable-grpc-gateway=false",
		"--logger=zap",
		"--log-level=warn",
	}
	if e.progressInterval > 0 {
		flag := "--watch-progress-notify-interval="
		if EtcdVersion(e.t).LessThan(utilversion.MajorMinor(3, 6)) {
			flag = "--experimental-watch-progress-notify-interval="
		}
		args = append(args, flag+e.progressInterval.String())
	}
	if e.streamLimit > 0 {
		args = append(args, fmt.Sprint("--max-concurrent-streams=", e.streamLimit))
	}
	if e.certs != nil {
		args = append(args, "--client-cert-auth", "--trusted-ca-file="+e.certs.ca,
			"--cert-file="+e.certs.server.cert, "--key-file="+e.certs.server.key)
	}
	m.run(binary, args)
}

// run starts the member as a child process.
func (m *Member) run(binary string, args []string) {
	e := m.cluster
	e.t.Helper()
	var output bytes.Buffer
	cmd := exec.Command(binary, args...)
	cmd.Stderr = &output
	if os.Getenv(logsEnv) != "" {
		cmd.Stderr = os.Stderr
	}
	expect.NoError(e.t, cmd.Start())
	m.stop = func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		if cmd.ProcessState.Exited() {
			e.t.Errorf("%s ended by itself (%v):\n%s", binary, cmd.ProcessState, &output)
		}
	}
}
