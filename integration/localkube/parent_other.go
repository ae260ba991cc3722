//go:build !linux

package localkube

import "syscall"

func childAttributes() *syscall.SysProcAttr { return nil }
