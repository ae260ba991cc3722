package example_test

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"runtime/pprof"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spf13/pflag"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/storage/value"
	"k8s.io/client-go/discovery"

	"github.com/crowsnest/crowsnest/example/internal/standalone"
	"github.com/crowsnest/crowsnest/example/server"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
	"github.com/crowsnest/crowsnest/internal/gate"
)

func TestRestartKeepsDataAndDoesNotSeedAgain(t *testing.T) {
	dir := t.TempDir()
	first := start(t, newOptions(dir))
	if got, want := first.shipNames(t, metav1.ListOptions{}), []string{"albatross", "petrel", "tern"}; !slices.Equal(got, want) {
		t.Fatalf("first start: got %v, want %v", got, want)
	}
	expect.NoError(t, first.ships.DeleteCollection(t.Context(), metav1.DeleteOptions{}, metav1.ListOptions{}))
	first.createShip(t, "gannet", "bergen")
	first.stop()

	second := start(t, newOptions(dir))
	if got, want := second.ClientConfig().BearerToken, first.ClientConfig().BearerToken; got != want {
		t.Error("the token changed")
	}
	if got := second.shipNames(t, metav1.ListOptions{}); !slices.Equal(got, []string{"gannet"}) {
		t.Errorf("after the restart: got %v, want only gannet", got)
	}
}

func TestReplicasShareAnEtcd(t *testing.T) {
	dir, err := standalone.OpenDir(t.TempDir())
	expect.NoError(t, err)
	t.Cleanup(func() { expect.NoError(t, dir.Close()) })
	etcd, err := dir.StartEtcd(bounded(t))
	expect.NoError(t, err)
	t.Cleanup(func() { expect.NoError(t, etcd.Close()) })
	replica := func() *instance {
		return start(t, parse(t, t.TempDir(), "--etcd-servers="+etcd.Endpoint))
	}

	a := replica()
	expect.NoError(t, a.ships.Delete(t.Context(), "tern", metav1.DeleteOptions{}))
	b := replica()
	a.createShip(t, "gannet", "bergen")
	if got, want := b.shipNames(t, metav1.ListOptions{}), []string{"albatross", "gannet", "petrel"}; !slices.Equal(got, want) {
		t.Errorf("the second replica lists %v, want %v", got, want)
	}
}

func TestStopEndsOpenWatchesCleanly(t *testing.T) {
	s := start(t, newOptions(t.TempDir()))
	// Read raw, because client-go's watch hides the difference between an end and a cut.
	client := discovery.NewDiscoveryClientForConfigOrDie(s.ClientConfig()).RESTClient()
	stream, err := client.Get().AbsPath(shipsPath).Param("watch", "true").Stream(bounded(t))
	expect.NoError(t, err)
	defer func() { _ = stream.Close() }()

	s.stop()
	if _, err := io.Copy(io.Discard, stream); err != nil {
		t.Errorf("the watch was cut: %v", err)
	}
}

func TestStopBeforeReady(t *testing.T) {
	s := launch(t, newOptions(t.TempDir()))
	// The health checks of k8s.io/apiserver dial etcd in the background, and never close a client that fails to connect.
	testenv.Eventually(t, func() error {
		var stacks strings.Builder
		expect.NoError(t, pprof.Lookup("goroutine").WriteTo(&stacks, 1))
		if strings.Contains(stacks.String(), "factory.newETCD3Check.func1") {
			return errors.New("a health check is dialling etcd")
		}
		return nil
	})
	s.stop()
}

func TestReadyzWaitsForTheCaches(t *testing.T) {
	dir := t.TempDir()
	start(t, newOptions(dir)).stop() // leaves objects for the next fill to read

	reads := &gatedReads{}
	open := reads.Hold()
	defer open()
	o := newOptions(dir)
	o.Recommended.Etcd.StorageConfig.Transformer = reads
	s := launch(t, o)

	// Once all else passes, the caches alone must hold readiness back.
	ctx := bounded(t)
	for ; ; time.Sleep(10 * time.Millisecond) {
		code, body := get(t, s.ClientConfig(), "/readyz?verbose")
		if code == http.StatusOK {
			t.Fatalf("ready while the caches cannot fill:\n%s", body)
		}
		if strings.Count(body, "[-]") == 1 && strings.Contains(body, "[-]crowsnest") {
			break
		}
		if ctx.Err() != nil {
			t.Fatalf("the caches never were the one failing check:\n%s", body)
		}
	}
	if code, body := get(t, s.ClientConfig(), "/livez?exclude=etcd"); code != http.StatusOK {
		t.Errorf("a filling cache must not fail liveness, got %d:\n%s", code, body)
	}

	open()
	expect.NoError(t, s.WaitReady(ctx))
	if code, body := get(t, s.ClientConfig(), "/readyz"); code != http.StatusOK {
		t.Errorf("got %d after the fill:\n%s", code, body)
	}
}

// gatedReads stores values as they are, and makes every read pass a gate.
type gatedReads struct{ gate.Gate }

func (g *gatedReads) TransformFromStorage(ctx context.Context, data []byte, _ value.Context) ([]byte, bool, error) {
	return data, false, g.Pass(ctx)
}

func (*gatedReads) TransformToStorage(_ context.Context, data []byte, _ value.Context) ([]byte, error) {
	return data, nil
}

func TestConflictsWithARunningServerAreExplained(t *testing.T) {
	dir := t.TempDir()
	running := start(t, newOptions(dir))
	address, err := url.Parse(running.ClientConfig().Host)
	expect.NoError(t, err)

	wantStartError(t, newOptions(dir), "another server is using the data directory "+dir)
	other := t.TempDir()
	wantStartError(t, parse(t, other, "--secure-port="+address.Port()), "address already in use (--secure-port")
	start(t, newOptions(other)) // the failed start let go of its directory
}

func TestBadFlagsAreNamedAndLeaveNothingBehind(t *testing.T) {
	for _, test := range []struct{ flag, want string }{
		{"--kubeconfig=cluster.yaml", "--kubeconfig needs --aggregated"},
		{"--client-ca-file=ca.crt", "--client-ca-file needs --aggregated"},
		{"--tls-cert-file=tls.crt", "a standalone server makes its own certificate"},
		{"--aggregated", "--etcd-servers must be specified"},
		{"--secure-port=70000", "--secure-port 70000"},
		{"--data-dir=", "--data-dir must not be empty"},
		{"--crowsnest-max-watchers=-1", "max-watchers"},
	} {
		dir := filepath.Join(t.TempDir(), "data")
		wantStartError(t, parse(t, dir, test.flag), test.want)
		if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("%s: the data directory was created", test.flag)
		}
	}
}

func TestStandaloneRefusesOtherAddresses(t *testing.T) {
	o := newOptions(t.TempDir())
	// With a listener given, nothing would be bound even if the check were broken.
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(t, err)
	defer func() { _ = listener.Close() }()
	o.Recommended.SecureServing.Listener = listener
	o.Recommended.SecureServing.BindAddress = net.IPv4zero
	wantStartError(t, o, "--bind-address 0.0.0.0 needs --aggregated")
}

func parse(t *testing.T, dataDir string, args ...string) *server.Options {
	t.Helper()
	o := newOptions(dataDir)
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	for _, section := range o.Flags().FlagSets {
		flags.AddFlagSet(section)
	}
	expect.NoError(t, flags.Parse(args))
	return o
}

func wantStartError(t *testing.T, o *server.Options, want string) {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	s, err := server.Start(ctx, o)
	cancel()
	if err == nil {
		t.Errorf("the server started (and stopped with %v), want an error with %q", s.Wait(), want)
	} else if !strings.Contains(err.Error(), want) {
		t.Errorf("got %q, want an error with %q", err, want)
	}
}
