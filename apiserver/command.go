package main

import (
	"context"
	"errors"
	"slices"

	"github.com/spf13/cobra"
	"k8s.io/apiserver/pkg/server/flagz"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	"k8s.io/client-go/rest"
	cliflag "k8s.io/component-base/cli/flag"
	"k8s.io/component-base/cli/globalflag"
	"k8s.io/component-base/logs"
	logsapi "k8s.io/component-base/logs/api/v1"
	featuremetrics "k8s.io/component-base/metrics/prometheus/feature"
	"k8s.io/component-base/term"
	"k8s.io/component-base/version"
	"k8s.io/component-base/version/verflag"
	"k8s.io/klog/v2"
	"k8s.io/kubernetes/cmd/kube-apiserver/app"
	"k8s.io/kubernetes/cmd/kube-apiserver/app/options"

	"github.com/crowsnest/crowsnest/apiserver/wiring"
	"github.com/crowsnest/crowsnest/cacher"
)

const name = "crowsnest-apiserver"

// settings is everything that the command line sets.
type settings struct {
	kube      *options.ServerRunOptions
	enabled   bool
	crowsnest *cacher.Options
	wiring    wiring.Options
}

// newCommand stands in for app.NewAPIServerCommand, which gives no access to the server's
// configuration between building and running it.
func newCommand() *cobra.Command {
	s := &settings{kube: options.NewServerRunOptions(), enabled: true, crowsnest: cacher.NewOptions()}
	command := &cobra.Command{
		Use:  name,
		Long: "kube-apiserver, with Crowsnest as its watch cache and etcd store.",
		// Upstream tolerates empty arguments, which templated command lines leave behind.
		Args: func(command *cobra.Command, args []string) error {
			return cobra.NoArgs(command, slices.DeleteFunc(args, func(arg string) bool { return arg == "" }))
		},
		// This applies --feature-gates and --emulated-version, on which all that follows depends.
		PersistentPreRunE: func(*cobra.Command, []string) error {
			return s.kube.GenericServerRunOptions.ComponentGlobalsRegistry.Set()
		},
		RunE: func(command *cobra.Command, _ []string) error {
			verflag.PrintAndExitIfRequested()
			if err := logsapi.ValidateAndApply(s.kube.Logs, utilfeature.DefaultFeatureGate); err != nil {
				return err
			}
			build := version.Get()
			klog.FromContext(command.Context()).Info("Starting "+name, "version", build.GitVersion, "commit", build.GitCommit, "crowsnest", s.enabled)
			cliflag.PrintFlags(command.Flags())
			return s.run(command.Context())
		},
	}

	sections := s.flags()
	for _, section := range sections.Order {
		command.Flags().AddFlagSet(sections.FlagSet(section))
	}
	width, _, _ := term.TerminalSize(command.OutOrStdout()) // 0, for no wrapping, unless it is a terminal
	cliflag.SetUsageAndHelpFunc(command, sections, width)
	return command
}

// flags returns the sections of --help, and shows them at /flagz.
func (s *settings) flags() cliflag.NamedFlagSets {
	sections := s.kube.Flags()

	ours := sections.FlagSet("crowsnest")
	ours.BoolVar(&s.enabled, "crowsnest", s.enabled, "Use Crowsnest. If false, the stock watch cache and etcd store serve the same data, and the other flags of this section have no effect.")
	ours.StringSliceVar(&s.wiring.LoopbackInformers, "crowsnest-loopback-informers", nil, "Those of pods, secrets and nodes of which the server's own informer is to hold a decoded copy, as on stock. Name one if an admission policy selects its parameters from it by label.")
	s.crowsnest.AddFlags(ours)

	global := sections.FlagSet("global")
	globalflag.AddGlobalFlags(global, name, logs.SkipLoggingConfigurationFlags())
	verflag.AddFlags(global)

	s.kube.Flagz = flagz.NamedFlagSetsReader{FlagSets: sections}
	return sections
}

// run serves until ctx ends.
func (s *settings) run(ctx context.Context) error {
	kube, err := s.kube.Complete(ctx)
	if err != nil {
		return err
	}
	if err := errors.Join(slices.Concat(kube.Validate(), s.crowsnest.Validate())...); err != nil {
		return err
	}

	// The process-wide state that app.Run leaves to its caller.
	rest.SetDefaultWarningHandler(rest.NoWarnings{})
	utilfeature.DefaultMutableFeatureGate.AddMetrics(featuremetrics.RecordFeatureInfo)
	kube.GenericServerRunOptions.ComponentGlobalsRegistry.AddMetrics()

	if !s.enabled {
		return app.Run(ctx, kube)
	}
	s.wiring.Cache = s.crowsnest.Option()
	return wiring.Run(ctx, kube, s.wiring)
}
