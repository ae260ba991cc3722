// Command kube-run starts crowsnest-apiserver for a try: on loopback and an embedded etcd, with a
// generated credential. "make kube-run" builds and runs both.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
)

type options struct {
	binary, dataDir string
	port            int
}

func main() {
	var o options
	command := &cobra.Command{
		Use:          "kube-run [flags] [-- flags of the server]",
		Long:         "Starts kube-apiserver on Crowsnest, on loopback and an embedded etcd.",
		SilenceUsage: true,
		Args: func(command *cobra.Command, args []string) error {
			if len(args) > 0 && command.ArgsLenAtDash() != 0 {
				return fmt.Errorf("unexpected argument %q: the server's flags go after --", args[0])
			}
			return nil
		},
		RunE: func(command *cobra.Command, serverFlags []string) error {
			ctx, restoreSignals := signal.NotifyContext(command.Context(), os.Interrupt, syscall.SIGTERM)
			context.AfterFunc(ctx, restoreSignals) // so that a second Ctrl-C kills the process
			if err := run(ctx, o, serverFlags, command.OutOrStdout()); !errors.Is(err, context.Canceled) {
				return err
			}
			return nil
		},
	}
	command.Flags().StringVar(&o.binary, "binary", "", "The server to run. The default is "+serverName+" beside this program, in ./bin or on PATH.")
	command.Flags().StringVar(&o.dataDir, "data-dir", ".run/kube", "Where to keep the kubeconfig, the certificate, the server's log and the data of etcd.")
	command.Flags().IntVar(&o.port, "secure-port", 6443, "The port to serve on. 0 picks a free one.")
	if command.Execute() != nil {
		os.Exit(1)
	}
}
