//go:build install

package install

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/crowsnest/crowsnest/internal/expect"
)

const (
	module   = "github.com/crowsnest/crowsnest"
	checkout = "../.."
	// versionPrefix marks every version that these tests make up.
	versionPrefix = "v0.0.0-installtest."
)

// release is HEAD published under a made-up version, and the environment of a user who can fetch it.
//
// That user has the developer's module cache, because compiled dependencies are
// reused only from the same paths. It is also their only proxy: nothing uses the network.
type release struct {
	version  string
	modCache string
	env      []string
}

func newRelease(t *testing.T) *release {
	r := &release{
		version:  fmt.Sprint(versionPrefix, time.Now().UnixNano()),
		modCache: run(t, checkout, nil, "go", "env", "GOMODCACHE"),
	}
	r.env = []string{
		"GOPROXY=" + r.dependencies(), "GONOPROXY=none", "GOSUMDB=off", "GOWORK=off",
		"GOTOOLCHAIN=local", // go test has put its own toolchain first on PATH
		"GIT_ALLOW_PROTOCOL=file",
	}
	t.Cleanup(func() { r.forget(t) })
	return r
}

func (r *release) dependencies() string {
	return "file://" + filepath.Join(r.modCache, "cache", "download")
}

// releaseByGit tags a local repository, to which git is redirected from the module's URL.
func releaseByGit(t *testing.T) *release {
	r, repo := newRelease(t), t.TempDir()
	r.env = append(r.env, "GONOPROXY="+module, "GIT_CONFIG_GLOBAL="+os.DevNull,
		"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://"+repo+".insteadOf", "GIT_CONFIG_VALUE_0=https://"+module)

	// A new history, since the checkout's may be shallow.
	archive := filepath.Join(t.TempDir(), "head.tar")
	run(t, checkout, nil, "git", "archive", "-o", archive, "HEAD")
	run(t, repo, nil, "tar", "-xf", archive)
	run(t, repo, r.env, "git", "init")
	run(t, repo, r.env, "git", "add", "--force", ".")
	run(t, repo, r.env, "git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Release")
	run(t, repo, r.env, "git", "tag", r.version)

	t.Cleanup(func() { r.forgetClone(t) })
	return r
}

// releaseByZip lays out a module proxy in a directory.
func releaseByZip(t *testing.T) *release {
	r, proxy := newRelease(t), t.TempDir()
	r.env = append(r.env, "GOPROXY=file://"+proxy+","+r.dependencies())

	dir := filepath.Join(proxy, module, "@v")
	expect.NoError(t, os.MkdirAll(dir, 0o755))
	archive := []string{"archive", "--prefix=" + module + "@" + r.version + "/", "-o", filepath.Join(dir, r.version+".zip"), "HEAD", "."}
	// A module's zip leaves out the modules nested in it.
	for file := range strings.SplitSeq(run(t, checkout, nil, "git", "ls-tree", "-r", "--name-only", "HEAD"), "\n") {
		if nested, found := strings.CutSuffix(file, "/go.mod"); found {
			archive = append(archive, ":(exclude)"+nested)
		}
	}
	run(t, checkout, nil, "git", archive...)
	for name, content := range map[string]string{
		"list":              r.version,
		r.version + ".info": fmt.Sprintf(`{"Version":%q}`, r.version),
		r.version + ".mod":  committed(t, "go.mod"),
	} {
		expect.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(content+"\n"), 0o644))
	}
	return r
}

// forget removes made-up versions from the module cache, also those of a run that was killed.
func (r *release) forget(t *testing.T) {
	downloads := filepath.Join(r.modCache, "cache", "download", module, "@v")
	for _, pattern := range []string{filepath.Join(r.modCache, module+"@"+versionPrefix+"*"), filepath.Join(downloads, versionPrefix+"*")} {
		paths, err := filepath.Glob(pattern)
		expect.NoError(t, err)
		for _, path := range paths {
			removeReadOnly(t, path)
		}
	}
	list := filepath.Join(downloads, "list")
	content, err := os.ReadFile(list)
	if errors.Is(err, fs.ErrNotExist) {
		return
	}
	expect.NoError(t, err)
	kept := slices.DeleteFunc(strings.SplitAfter(string(content), "\n"), func(line string) bool { return strings.HasPrefix(line, versionPrefix) })
	expect.NoError(t, os.WriteFile(list, []byte(strings.Join(kept, "")), 0o644))
}

// forgetClone removes the go command's clone of the module's URL, which now holds the made-up tag.
func (r *release) forgetClone(t *testing.T) {
	infos, err := filepath.Glob(filepath.Join(r.modCache, "cache", "vcs", "*.info"))
	expect.NoError(t, err)
	for _, info := range infos {
		origin, err := os.ReadFile(info)
		expect.NoError(t, err)
		if clone := strings.TrimSuffix(info, ".info"); strings.HasSuffix(string(origin), "https://"+module) {
			expect.NoError(t, errors.Join(os.RemoveAll(clone), os.RemoveAll(clone+".lock"), os.Remove(info)))
		}
	}
}

func removeReadOnly(t *testing.T, root string) {
	expect.NoError(t, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			err = os.Chmod(path, 0o755)
		}
		return err
	}))
	expect.NoError(t, os.RemoveAll(root))
}

func committed(t *testing.T, path string) string {
	t.Helper()
	return run(t, checkout, nil, "git", "show", "HEAD:"+path)
}

// run returns the command's standard output, trimmed.
func run(t *testing.T, dir string, env []string, program string, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.Command(program, args...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	cmd.Env = append(cmd.Environ(), env...)
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", cmd, err, out, &stderr)
	}
	return strings.TrimSpace(string(out))
}
