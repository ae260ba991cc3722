package server

import (
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/spf13/pflag"
	genericoptions "k8s.io/apiserver/pkg/server/options"
	cliflag "k8s.io/component-base/cli/flag"

	"github.com/crowsnest/crowsnest/cacher"
	"github.com/crowsnest/crowsnest/example/api/v1alpha1"
	"github.com/crowsnest/crowsnest/example/internal/registry"
)

// Options configures one server. Start fills in what is left open, so each
// server needs Options of its own.
type Options struct {
	// Aggregated makes the server an extension of a kube-apiserver, which decides
	// who may do what. Otherwise it is standalone: on loopback, for one user.
	Aggregated bool
	// DataDir holds a standalone server's credential, certificate and embedded etcd.
	DataDir string

	// Generic and Recommended are the usual options of k8s.io/apiserver. A standalone
	// server with no etcd servers embeds one. Port 0 picks a free port.
	Generic     *genericoptions.ServerRunOptions
	Recommended *genericoptions.RecommendedOptions
	// Cache tunes Crowsnest.
	Cache *cacher.Options

	// clusterFlags are the flags that mean nothing to a standalone server.
	clusterFlags *pflag.FlagSet
}

// NewOptions returns the options of a standalone server on 127.0.0.1:8443.
func NewOptions() *Options {
	o := &Options{
		DataDir:     ".run",
		Generic:     genericoptions.NewServerRunOptions(),
		Recommended: genericoptions.NewRecommendedOptions("/crowsnest-example", registry.Codecs.LegacyCodec(v1alpha1.GroupVersion)),
		Cache:       cacher.NewOptions(),
	}
	o.Recommended.Etcd.StorageConfig.EncodeVersioner = v1alpha1.GroupVersion
	serving := o.Recommended.SecureServing
	serving.BindAddress, serving.BindPort = net.IPv4(127, 0, 0, 1), 8443
	serving.ServerCert.CertDirectory = ""
	// By default, open watches would hold up shutdown for a whole request timeout.
	o.Generic.ShutdownWatchTerminationGracePeriod = 5 * time.Second
	o.Generic.ShutdownSendRetryAfter = true
	return o
}

// Flags returns the command-line flags, in sections.
func (o *Options) Flags() cliflag.NamedFlagSets {
	var sets cliflag.NamedFlagSets
	mode := sets.FlagSet("mode")
	mode.BoolVar(&o.Aggregated, "aggregated", o.Aggregated,
		"Run behind a kube-apiserver, which authenticates and authorizes requests. Otherwise run standalone, on loopback, with a generated credential.")
	mode.StringVar(&o.DataDir, "data-dir", o.DataDir,
		"Where a standalone server keeps its kubeconfig, its certificate and, without --etcd-servers, the data of its embedded etcd.")

	r := o.Recommended
	o.Cache.AddFlags(sets.FlagSet("cache"))
	r.Etcd.AddFlags(sets.FlagSet("etcd"))
	r.SecureServing.AddFlags(sets.FlagSet("serving"))
	o.Generic.AddUniversalFlags(sets.FlagSet("generic"))
	r.Features.AddFlags(sets.FlagSet("generic"))
	r.EgressSelector.AddFlags(sets.FlagSet("generic"))
	r.Traces.AddFlags(sets.FlagSet("generic"))
	r.Audit.AddFlags(sets.FlagSet("audit"))

	o.clusterFlags = sets.FlagSet("aggregated server")
	r.CoreAPI.AddFlags(o.clusterFlags)
	r.Authentication.AddFlags(o.clusterFlags)
	r.Authorization.AddFlags(o.clusterFlags)
	r.Admission.AddFlags(o.clusterFlags)
	return sets
}

// validate runs before anything is created, so that a bad flag leaves nothing behind.
func (o *Options) validate() error {
	errs := append(o.Generic.Validate(), o.Cache.Validate()...)
	recommended := *o.Recommended
	if !o.Aggregated {
		errs = append(errs, o.validateStandalone()...)
		if o.embedsEtcd() {
			etcd := *recommended.Etcd
			etcd.StorageConfig.Transport.ServerList = []string{"embedded"}
			recommended.Etcd = &etcd
		}
	}
	return errors.Join(append(errs, recommended.Validate()...)...)
}

func (o *Options) validateStandalone() []error {
	var errs []error
	serving := o.Recommended.SecureServing
	if !serving.BindAddress.IsLoopback() {
		errs = append(errs, fmt.Errorf("--bind-address %s needs --aggregated: a standalone server listens on loopback only", serving.BindAddress))
	}
	if serving.ServerCert.CertKey != (genericoptions.CertKey{}) || serving.ServerCert.CertDirectory != "" {
		errs = append(errs, errors.New("--tls-cert-file, --tls-private-key-file and --cert-dir need --aggregated: a standalone server makes its own certificate"))
	}
	if o.DataDir == "" {
		errs = append(errs, errors.New("--data-dir must not be empty"))
	}
	if o.clusterFlags != nil {
		o.clusterFlags.VisitAll(func(flag *pflag.Flag) {
			if flag.Changed {
				errs = append(errs, fmt.Errorf("--%s needs --aggregated", flag.Name))
			}
		})
	}
	return errs
}

func (o *Options) embedsEtcd() bool {
	return !o.Aggregated && len(o.Recommended.Etcd.StorageConfig.Transport.ServerList) == 0
}
