// Command crowsnest-example serves Ships and Harbors through Crowsnest,
// standalone or, with --aggregated, behind a kube-apiserver.
package main

import (
	"context"
	"errors"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
	"k8s.io/component-base/cli"
	cliflag "k8s.io/component-base/cli/flag"
	"k8s.io/component-base/cli/globalflag"

	"github.com/crowsnest/crowsnest/example/server"
)

func main() {
	options := server.NewOptions()
	command := &cobra.Command{
		Use:  "crowsnest-example",
		Long: "An example API server on Crowsnest. With no flags it runs standalone, on loopback and an embedded etcd.",
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			// Applies --feature-gates and --emulated-version, which hold for the whole process.
			if err := options.Generic.ComponentGlobalsRegistry.Set(); err != nil {
				return err
			}
			ctx, restoreSignals := signal.NotifyContext(command.Context(), os.Interrupt, syscall.SIGTERM)
			context.AfterFunc(ctx, restoreSignals) // so that a second Ctrl-C kills the process
			return run(ctx, options, command.OutOrStdout())
		},
	}
	sections := options.Flags()
	globalflag.AddGlobalFlags(sections.FlagSet("global"), command.Name())
	for _, flags := range sections.FlagSets {
		command.Flags().AddFlagSet(flags)
	}
	cliflag.SetUsageAndHelpFunc(command, sections, 120)
	os.Exit(cli.Run(command))
}

// run serves until ctx ends, which is no error even during start-up.
func run(ctx context.Context, options *server.Options, out io.Writer) error {
	s, err := server.Start(ctx, options)
	if errors.Is(err, context.Canceled) {
		return nil
	}
	if err != nil {
		return err
	}
	if s.WaitReady(ctx) == nil {
		_, _ = io.WriteString(out, s.Welcome())
	}
	return s.Wait()
}
