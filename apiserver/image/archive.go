package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strings"
	"time"

	"github.com/distribution/reference"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	specs "github.com/opencontainers/image-spec/specs-go/v1"
)

// imageName returns the name in full, as a kubelet asks its runtime for it. The default tag is the
// version, with "_" for "+": that is where "kubeadm upgrade" reads a server's version from.
func imageName(name, version string) (reference.NamedTagged, error) {
	named, err := reference.ParseNormalizedNamed(name)
	if err != nil {
		return nil, fmt.Errorf("%q is not the name of an image: %w", name, err)
	}
	if _, ok := named.(reference.Digested); ok {
		return nil, fmt.Errorf("%q has a digest, which cannot be chosen", name)
	}
	if tagged, ok := named.(reference.NamedTagged); ok {
		return tagged, nil
	}
	return reference.WithTag(named, strings.Replace(version, "+", "_", 1))
}

// writeArchive writes an OCI image layout as a tar file. Beside the layout's index lies a manifest.json
// that names the same blobs, for docker and crane, which read only that.
func writeArchive(to string, name reference.NamedTagged, image v1.Image) error {
	dir, err := os.MkdirTemp("", "crowsnest-image-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	if err := writeLayout(dir, name, image); err != nil {
		return err
	}

	var files []file
	root := os.DirFS(dir)
	err = fs.WalkDir(root, ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil || name == ".":
			return err
		case entry.IsDir():
			files = append(files, directory(name+"/"))
			return nil
		}
		content, err := fs.ReadFile(root, name)
		files = append(files, file{name: name, mode: 0o644, content: content})
		return err
	})
	if err != nil {
		return err
	}
	var archive bytes.Buffer
	if err := writeTar(&archive, time.Unix(0, 0), files); err != nil {
		return err
	}
	return os.WriteFile(to, archive.Bytes(), 0o644)
}

func writeLayout(dir string, name reference.NamedTagged, image v1.Image) error {
	config, err := image.ConfigFile()
	if err != nil {
		return err
	}
	manifest, err := image.Manifest()
	if err != nil {
		return err
	}
	folder, err := layout.Write(dir, empty.Index)
	if err != nil {
		return err
	}
	names := map[string]string{"io.containerd.image.name": name.String(), specs.AnnotationRefName: name.Tag()}
	if err := folder.AppendImage(image, layout.WithAnnotations(names), layout.WithPlatform(*config.Platform())); err != nil {
		return err
	}

	blob := func(d v1.Descriptor) string { return path.Join(specs.ImageBlobsDir, d.Digest.Algorithm, d.Digest.Hex) }
	forDocker := tarball.Descriptor{Config: blob(manifest.Config), RepoTags: []string{name.String()}}
	for _, layer := range manifest.Layers {
		forDocker.Layers = append(forDocker.Layers, blob(layer))
	}
	content, err := json.Marshal(tarball.Manifest{forDocker})
	if err != nil {
		return err
	}
	return folder.WriteFile("manifest.json", content, 0o644)
}
