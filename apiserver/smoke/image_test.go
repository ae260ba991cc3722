//go:build linux

package smoke

import (
	"archive/tar"
	"crypto/x509"
	"debug/buildinfo"
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/validate"
	specs "github.com/opencontainers/image-spec/specs-go/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/cert"
	"k8s.io/kubernetes/cmd/kubeadm/app/apis/kubeadm"
	"k8s.io/kubernetes/cmd/kubeadm/app/constants"
	"k8s.io/kubernetes/cmd/kubeadm/app/phases/certs"
	"k8s.io/kubernetes/cmd/kubeadm/app/phases/controlplane"
	"k8s.io/kubernetes/cmd/kubeadm/app/util/pkiutil"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/program"
	"github.com/crowsnest/crowsnest/internal/expect"
)

const archive = "../../bin/crowsnest-apiserver-" + runtime.GOARCH + ".tar"

// TestImageUnderKubeadm runs what "make image" wrote as a kubelet would, but without a container:
// kubeadm's own code makes the certificates and the Pod, and the command is looked up in the image.
func TestImageUnderKubeadm(t *testing.T) {
	image, tag := openImage(t)
	config, err := image.ConfigFile()
	expect.NoError(t, err)
	expect.Equal(t, "platform", config.Platform().String(), "linux/"+runtime.GOARCH)
	root := t.TempDir()
	headers := untar(t, mutate.Extract(image), root)

	container, admin := kubeadmPod(t)
	server := filepath.Join(root, strings.TrimPrefix(config.Config.Env[0], "PATH="), container.Command[0])
	cmd := exec.Command(server, container.Command[1:]...)
	cmd.Dir, cmd.Env = root, config.Config.Env
	process := program.Spawn(t, cmd)

	anonymous := kubernetes.NewForConfigOrDie(rest.AnonymousClientConfig(admin))
	for _, probe := range []*corev1.Probe{container.StartupProbe, container.LivenessProbe, container.ReadinessProbe} {
		process.Until(t, func() error { return anonymous.RESTClient().Get().AbsPath(probe.HTTPGet.Path).Do(t.Context()).Error() })
	}
	client := kubernetes.NewForConfigOrDie(admin)
	get := func(path string) []byte {
		body, err := client.RESTClient().Get().AbsPath(path).DoRaw(t.Context())
		expect.NoError(t, err)
		return body
	}
	_, err = client.CoreV1().ConfigMaps(metav1.NamespaceSystem).Create(t.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "mine"}}, metav1.CreateOptions{})
	expect.NoError(t, err)
	list, err := client.CoreV1().ConfigMaps("").List(t.Context(), metav1.ListOptions{FieldSelector: "metadata.name=mine"})
	expect.NoError(t, err)
	expect.Equal(t, "objects listed", len(list.Items), 1)

	t.Run("version", func(t *testing.T) {
		info, err := client.Discovery().ServerVersion()
		expect.NoError(t, err)
		expectKubernetesRelease(t, info.GitVersion, linkedKubernetes(t, server))
		_, ours, found := strings.Cut(info.GitVersion, "+crowsnest.")
		if !found || info.GitCommit != "" && !strings.Contains(ours, ".g"+info.GitCommit[:12]) {
			t.Fatalf("/version lacks Crowsnest's version or commit: %#v", info)
		}
		expect.Equal(t, "the tag, as kubeadm reads it", strings.Replace(tag, "_", "+", 1), info.GitVersion)
		expect.Equal(t, "the label", config.Config.Labels[specs.AnnotationVersion], info.GitVersion)

		// Manifests that keep the entry point name the server after it.
		printed, err := exec.Command(filepath.Join(root, config.Config.Entrypoint[0]), server, "--version").Output()
		expect.NoError(t, err)
		expect.Equal(t, "--version", string(printed), "Kubernetes "+info.GitVersion+"\n")
		if first, _, _ := strings.Cut(process.String(), "\n"); !strings.Contains(first, info.GitVersion) {
			t.Errorf("the first line of the log is %q", first)
		}
		if !strings.Contains(string(get("/metrics")), fmt.Sprintf("go_version=%q,version=%q}", info.GoVersion, ours)) {
			t.Errorf("crowsnest_build_info lacks the version %s", ours)
		}

		var status cacher.Status
		expect.NoError(t, json.Unmarshal(get(cacher.StatusPath), &status))
		self := slices.IndexFunc(status.Clients, func(c cacher.ClientStatus) bool { return c.User == "system:apiserver" })
		release, _, _ := strings.Cut(strings.TrimSuffix(info.GitVersion, "+crowsnest."+ours), "-")
		if self < 0 || !strings.HasPrefix(status.Clients[self].Uses[0].UserAgent, "kube-apiserver/"+release+"+crowsnest."+ours+" (") {
			t.Errorf("the server's own user agent lacks its version: %+v", status.Clients)
		}
	})

	t.Run("files", func(t *testing.T) {
		roots, err := os.ReadFile(filepath.Join(root, "etc/ssl/certs/ca-certificates.crt"))
		expect.NoError(t, err)
		expect.Equal(t, "has public roots", x509.NewCertPool().AppendCertsFromPEM(roots), true)
		expect.Equal(t, "the mode of /tmp", headers["tmp"].Mode, 0o1777)
		// These are the bytes that setcap cap_net_bind_service=+ep writes.
		expect.Equal(t, "capabilities", fmt.Sprintf("%x", headers["usr/local/bin/kube-apiserver"].PAXRecords["SCHILY.xattr.security.capability"]),
			"0100000200040000000000000000000000000000")
	})
	process.Stop(t, syscall.SIGTERM)
}

// openImage reads the archive as an OCI layout, as containerd does, and expects the same image where docker looks.
func openImage(t *testing.T) (image v1.Image, tag string) {
	content, err := os.Open(archive)
	expect.NoError(t, err)
	dir := t.TempDir()
	untar(t, content, dir)
	index, err := layout.ImageIndexFromPath(dir)
	expect.NoError(t, err)
	expect.NoError(t, validate.Index(index))
	manifest, err := index.IndexManifest()
	expect.NoError(t, err)
	expect.Equal(t, "images", len(manifest.Manifests), 1)
	image, err = index.Image(manifest.Manifests[0].Digest)
	expect.NoError(t, err)

	forDocker, err := tarball.ImageFromPath(archive, nil)
	expect.NoError(t, err)
	expect.NoError(t, validate.Image(forDocker))
	id, err := image.ConfigName()
	expect.NoError(t, err)
	dockerID, err := forDocker.ConfigName()
	expect.NoError(t, err)
	expect.Equal(t, "the image's ID for docker", dockerID, id)
	return image, manifest.Manifests[0].Annotations[specs.AnnotationRefName]
}

// untar returns the headers by name.
func untar(t *testing.T, from io.ReadCloser, dir string) map[string]*tar.Header {
	defer func() { expect.NoError(t, from.Close()) }()
	root, err := os.OpenRoot(dir)
	expect.NoError(t, err)
	defer func() { expect.NoError(t, root.Close()) }()
	headers := map[string]*tar.Header{}
	for files := tar.NewReader(from); ; {
		header, err := files.Next()
		if err == io.EOF {
			return headers
		}
		expect.NoError(t, err)
		headers[filepath.Clean(header.Name)] = header
		if header.Typeflag == tar.TypeDir {
			expect.NoError(t, root.Mkdir(header.Name, 0o700))
			continue
		}
		content, err := io.ReadAll(files)
		expect.NoError(t, err)
		expect.NoError(t, root.WriteFile(header.Name, content, header.FileInfo().Mode().Perm()))
	}
}

// kubeadmPod returns the container of kubeadm's manifest for a cluster with a new etcd, and a client that has every right there.
func kubeadmPod(t *testing.T) (corev1.Container, *rest.Config) {
	address := netip.MustParseAddrPort(testenv.ReserveAddress(t))
	etcd := testenv.StartEtcd(t, testenv.WithMutualTLS()).Transport()
	cluster := &kubeadm.InitConfiguration{
		NodeRegistration: kubeadm.NodeRegistrationOptions{Name: "node"},
		// The server only writes this address into its Endpoints, which refuse a loopback one.
		LocalAPIEndpoint: kubeadm.APIEndpoint{AdvertiseAddress: "192.0.2.1", BindPort: int32(address.Port())},
		ClusterConfiguration: kubeadm.ClusterConfiguration{
			CertificatesDir: t.TempDir(), EncryptionAlgorithm: kubeadm.EncryptionAlgorithmECDSAP256,
			Networking: kubeadm.Networking{ServiceSubnet: "10.96.0.0/12", DNSDomain: "cluster.local"},
			Etcd:       kubeadm.Etcd{External: &kubeadm.ExternalEtcd{Endpoints: etcd.ServerList, CAFile: etcd.TrustedCAFile, CertFile: etcd.CertFile, KeyFile: etcd.KeyFile}},
			APIServer: kubeadm.APIServer{
				CertSANs:              []string{"127.0.0.1"},
				ControlPlaneComponent: kubeadm.ControlPlaneComponent{ExtraArgs: []kubeadm.Arg{{Name: "bind-address", Value: "127.0.0.1"}}},
			},
		},
	}
	expect.NoError(t, certs.CreatePKIAssets(cluster))
	pod := controlplane.GetStaticPodSpecs(&cluster.ClusterConfiguration, &cluster.LocalAPIEndpoint, nil)[constants.KubeAPIServer]

	ca, caKey, err := pkiutil.TryLoadCertAndKeyFromDisk(cluster.CertificatesDir, constants.CACertAndKeyBaseName)
	expect.NoError(t, err)
	certificate, key, err := pkiutil.NewCertAndKey(ca, caKey, &pkiutil.CertConfig{
		EncryptionAlgorithm: cluster.EncryptionAlgorithm,
		Config:              cert.Config{CommonName: "admin", Organization: []string{constants.SystemPrivilegedGroup}, Usages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}},
	})
	expect.NoError(t, err)
	expect.NoError(t, pkiutil.WriteCertAndKey(cluster.CertificatesDir, "admin", certificate, key))
	in := func(name string) string { return filepath.Join(cluster.CertificatesDir, name) }
	return pod.Spec.Containers[0], &rest.Config{Host: "https://" + address.String(), TLSClientConfig: rest.TLSClientConfig{
		CAFile: in(constants.CACertName), CertFile: in("admin.crt"), KeyFile: in("admin.key"),
	}}
}

func linkedKubernetes(t *testing.T, binary string) string {
	build, err := buildinfo.ReadFile(binary)
	expect.NoError(t, err)
	for _, module := range build.Deps {
		if module.Path == "k8s.io/kubernetes" {
			return module.Version
		}
	}
	t.Fatal("the binary has no k8s.io/kubernetes")
	return ""
}
