//go:build browser

package browser

import (
	"bufio"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"testing"
	"time"

	"k8s.io/client-go/util/cert"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/internal/expect"
)

type params map[string]any

// chromium is a browser, driven by the DevTools protocol over a pair of pipes.
type chromium struct {
	commands, replies *os.File
	reader            *bufio.Reader
	serial            int
	// problems are the uncaught exceptions and security violations so far.
	problems []string
	// log is the rest of the console, such as failed requests, to explain a failure.
	log []string
}

type tab struct {
	*chromium
	session string
}

// openTab starts a browser that trusts the certificate in a file.
func openTab(t *testing.T, certFile string) *tab {
	t.Helper()
	certs, err := cert.CertsFromFile(certFile)
	expect.NoError(t, err)
	pin := sha256.Sum256(certs[0].RawSubjectPublicKeyInfo)
	// Not t.TempDir, which fails the test if a straggling child process writes once more.
	profile, err := os.MkdirTemp("", "chromium")
	expect.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(profile) })
	cmd := exec.Command(findChromium(t), "--headless", "--remote-debugging-pipe", "--user-data-dir="+profile,
		"--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server", "--disable-dev-shm-usage",
		"--disable-background-networking", "--disable-component-update", "--disable-sync",
		"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
		"--ignore-certificate-errors-spki-list="+base64.StdEncoding.EncodeToString(pin[:]))
	if os.Geteuid() == 0 {
		cmd.Args = append(cmd.Args, "--no-sandbox") // or it refuses to start
	}
	theirCommands, commands, err := os.Pipe()
	expect.NoError(t, err)
	replies, theirReplies, err := os.Pipe()
	expect.NoError(t, err)
	cmd.ExtraFiles = []*os.File{theirCommands, theirReplies}
	expect.NoError(t, errors.Join(cmd.Start(), theirCommands.Close(), theirReplies.Close()))
	t.Cleanup(func() {
		_ = commands.Close() // which makes it quit
		defer time.AfterFunc(10*time.Second, func() { _ = cmd.Process.Kill() }).Stop()
		_ = cmd.Wait()
		_ = replies.Close()
	})

	return (&chromium{commands: commands, replies: replies, reader: bufio.NewReader(replies)}).newTab(t)
}

func (c *chromium) newTab(t *testing.T) *tab {
	t.Helper()
	b := &tab{chromium: c}
	target := must[struct{ TargetID string }](t, b, "Target.createTarget", params{"url": "about:blank"})
	b.session = must[struct{ SessionID string }](t, b, "Target.attachToTarget", params{"targetId": target.TargetID, "flatten": true}).SessionID
	b.do(t, "Runtime.enable", params{})
	b.do(t, "Log.enable", params{})
	return b
}

func findChromium(t *testing.T) string {
	t.Helper()
	for _, name := range []string{"chromium", "chromium-browser", "google-chrome"} {
		if path, err := exec.LookPath(name); err == nil {
			return path
		}
	}
	t.Fatal("this test needs chromium on PATH")
	return ""
}

func call[Result any](b *tab, method string, p params) (result Result, err error) {
	b.serial++
	command := params{"id": b.serial, "method": method, "params": p}
	if b.session != "" {
		command["sessionId"] = b.session
	}
	encoded, err := json.Marshal(command)
	if err != nil {
		return result, err
	}
	if _, err := b.commands.Write(append(encoded, 0)); err != nil {
		return result, err
	}
	if err := b.replies.SetReadDeadline(time.Now().Add(testenv.Timeout)); err != nil {
		return result, err
	}
	for {
		encoded, err := b.reader.ReadBytes(0)
		if err != nil {
			return result, fmt.Errorf("%s: reading from Chromium: %w", method, err)
		}
		var message struct {
			ID     int
			Method string
			Params struct {
				Entry struct{ Source, Text, URL string }
			}
			Result, Error json.RawMessage
		}
		switch err := json.Unmarshal(encoded[:len(encoded)-1], &message); {
		case err != nil:
			return result, err
		case message.Method == "Runtime.exceptionThrown", message.Params.Entry.Source == "security":
			b.problems = append(b.problems, string(encoded))
		case message.Method == "Log.entryAdded":
			b.log = append(b.log, fmt.Sprint(message.Params.Entry))
		case message.ID == b.serial && message.Error != nil:
			return result, fmt.Errorf("%s: %s", method, message.Error)
		case message.ID == b.serial:
			err := json.Unmarshal(message.Result, &result)
			return result, err
		}
	}
}

func must[Result any](t *testing.T, b *tab, method string, p params) Result {
	t.Helper()
	result, err := call[Result](b, method, p)
	expect.NoError(t, err)
	return result
}

func (b *tab) do(t *testing.T, method string, p params) {
	t.Helper()
	must[struct{}](t, b, method, p)
}

// await waits until a JavaScript expression, as a string, has a value.
func (b *tab) await(t *testing.T, expression, want string) {
	t.Helper()
	testenv.Eventually(t, func() error {
		got, err := call[struct {
			Result struct{ Value, Description string }
		}](b, "Runtime.evaluate", params{"expression": "String(" + expression + ")"})
		if err == nil && got.Result.Value != want {
			err = fmt.Errorf("%s is %q, want %q %s\nconsole: %q %q", expression, got.Result.Value, want, got.Result.Description, b.problems, b.log)
		}
		return err
	})
}

// run executes a script once, and waits for it if it ends in a promise.
func (b *tab) run(t *testing.T, script string) {
	t.Helper()
	result := must[struct{ ExceptionDetails json.RawMessage }](t, b, "Runtime.evaluate", params{"expression": script, "awaitPromise": true})
	if result.ExceptionDetails != nil {
		t.Fatalf("%s: %s", script, result.ExceptionDetails)
	}
}

func (b *tab) expectNoProblems(t *testing.T) {
	t.Helper()
	if len(b.problems) > 0 {
		t.Errorf("the browser reported %q", b.problems)
	}
}

func (b *tab) resize(t *testing.T, width, height int) {
	t.Helper()
	b.do(t, "Emulation.setDeviceMetricsOverride", params{"width": width, "height": height, "deviceScaleFactor": 1.5, "mobile": false})
	b.await(t, "innerWidth", strconv.Itoa(width))
}

func (b *tab) screenshot(t *testing.T, file string) {
	t.Helper()
	b.await(t, "document.getAnimations().length", "0")
	expect.NoError(t, os.WriteFile(file, must[struct{ Data []byte }](t, b, "Page.captureScreenshot", params{}).Data, 0o644))
}
