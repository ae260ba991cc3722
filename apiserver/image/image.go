package main

import (
	"archive/tar"
	"bytes"
	"debug/elf"
	"encoding/binary"
	"encoding/pem"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
	specs "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/crypto/x509roots/fallback/bundle"
	"k8s.io/apimachinery/pkg/version"
)

// inputs are all that an image depends on: the same ones give the same digest.
type inputs struct {
	server, runner, license string // paths
	version                 version.Info
}

// image has what manifests use of upstream's: the server on PATH under upstream's name, and /go-runner.
func (in inputs) image() (v1.Image, error) {
	server, architecture, err := readProgram(in.server)
	if err != nil {
		return nil, err
	}
	runner, other, err := readProgram(in.runner)
	if err != nil {
		return nil, err
	}
	if other != architecture {
		return nil, fmt.Errorf("%s is for %s, and %s for %s", in.server, architecture, in.runner, other)
	}
	license, err := os.ReadFile(in.license)
	if err != nil {
		return nil, err
	}
	created, err := time.Parse(time.RFC3339, in.version.BuildDate)
	if err != nil {
		return nil, err
	}
	layer, err := newLayer(created, []file{
		directory("etc/"), directory("etc/ssl/"), directory("etc/ssl/certs/"),
		{name: "etc/ssl/certs/ca-certificates.crt", mode: 0o644, content: publicRoots()},
		{name: "etc/passwd", mode: 0o644, content: []byte("root:x:0:0:root:/:/sbin/nologin\n")},
		{name: "etc/group", mode: 0o644, content: []byte("root:x:0:\n")},
		{name: "LICENSE", mode: 0o644, content: license},
		{name: "go-runner", mode: 0o755, content: runner},
		{name: "tmp/", mode: 0o1777},
		directory("usr/"), directory("usr/local/"), directory("usr/local/bin/"),
		{name: "usr/local/bin/kube-apiserver", mode: 0o755, content: server, attributes: mayBindLowPorts()},
		directory("var/"), directory("var/run/"), // the default --cert-dir lies below
	})
	if err != nil {
		return nil, err
	}

	base := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	image, err := mutate.ConfigFile(base, &v1.ConfigFile{
		OS: "linux", Architecture: architecture, Created: v1.Time{Time: created}, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{
			Entrypoint: []string{"/go-runner"}, WorkingDir: "/", Env: []string{"PATH=/usr/local/bin"},
			Labels: map[string]string{
				specs.AnnotationTitle: "crowsnest-apiserver", specs.AnnotationLicenses: "Apache-2.0",
				specs.AnnotationSource:  "https://github.com/crowsnest/crowsnest",
				specs.AnnotationVersion: in.version.GitVersion, specs.AnnotationRevision: in.version.GitCommit,
			},
		},
	})
	if err != nil {
		return nil, err
	}
	return mutate.Append(image, mutate.Addendum{Layer: layer, History: v1.History{Created: v1.Time{Time: created}}})
}

var architectures = map[elf.Machine]string{elf.EM_X86_64: "amd64", elf.EM_AARCH64: "arm64"}

// readProgram refuses a program that could not start in the image, which has no C library.
func readProgram(path string) (content []byte, architecture string, err error) {
	if content, err = os.ReadFile(path); err != nil {
		return nil, "", err
	}
	program, err := elf.NewFile(bytes.NewReader(content))
	if err != nil {
		return nil, "", fmt.Errorf("%s is not a program for Linux: %w", path, err)
	}
	if slices.ContainsFunc(program.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		return nil, "", fmt.Errorf("%s is not static: build it with CGO_ENABLED=0", path)
	}
	if architecture = architectures[program.Machine]; architecture == "" {
		return nil, "", fmt.Errorf("%s is for %v, and not for amd64 or arm64", path, program.Machine)
	}
	return content, architecture, nil
}

// publicRoots returns Mozilla's certificate authorities, by which the server trusts a public OIDC issuer or webhook.
// Those that are trusted only within limits are left out, as a PEM file cannot state the limits.
func publicRoots() []byte {
	var roots []byte
	for root := range bundle.Roots() {
		if root.Constraint == nil {
			roots = append(roots, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: root.Certificate})...)
		}
	}
	return roots
}

// mayBindLowPorts is "setcap cap_net_bind_service=+ep", which upstream's server has so that any user can serve port 443.
// The value is the kernel's struct vfs_cap_data; see capabilities(7).
func mayBindLowPorts() map[string]string {
	const revision2, effective, netBindService = 0x02000000, 1, 1 << 10
	var value []byte
	for _, word := range []uint32{revision2 | effective, netBindService, 0, 0, 0} {
		value = binary.LittleEndian.AppendUint32(value, word)
	}
	return map[string]string{"SCHILY.xattr.security.capability": string(value)}
}

// A file belongs to root. It is a directory if its name ends with a slash.
type file struct {
	name       string
	mode       int64
	content    []byte
	attributes map[string]string
}

func directory(name string) file { return file{name: name, mode: 0o755} }

func newLayer(modified time.Time, files []file) (v1.Layer, error) {
	var archive bytes.Buffer
	if err := writeTar(&archive, modified, files); err != nil {
		return nil, err
	}
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(archive.Bytes())), nil }
	return tarball.LayerFromOpener(open, tarball.WithMediaType(types.OCILayer), tarball.WithCompressedCaching)
}

func writeTar(to io.Writer, modified time.Time, files []file) error {
	w := tar.NewWriter(to)
	for _, f := range files {
		if err := w.WriteHeader(&tar.Header{Name: f.name, Mode: f.mode, Size: int64(len(f.content)), ModTime: modified, PAXRecords: f.attributes}); err != nil {
			return err
		}
		if _, err := w.Write(f.content); err != nil {
			return err
		}
	}
	return w.Close()
}
