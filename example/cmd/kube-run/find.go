package main

import (
	"fmt"
	"os/exec"
	"path/filepath"
)

const serverName = "crowsnest-apiserver"

// findServer returns the path of the server to run, given --binary and the path of this program.
func findServer(chosen, self string) (string, error) {
	if chosen != "" {
		path, err := exec.LookPath(chosen)
		if err != nil {
			return "", fmt.Errorf("--binary: %w", err)
		}
		return path, nil
	}
	// "go run" puts this program in a temporary folder, and leaves the server in the checkout's bin.
	candidates := []string{filepath.Join("bin", serverName), serverName}
	if target, err := filepath.EvalSymlinks(self); err == nil && self != "" {
		candidates = append([]string{filepath.Join(filepath.Dir(target), serverName)}, candidates...)
	}
	for _, candidate := range candidates {
		if path, err := exec.LookPath(candidate); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf(`%[1]s is not beside this program, in ./bin or on PATH; "make %[1]s" builds it, and --binary names one elsewhere`, serverName)
}
