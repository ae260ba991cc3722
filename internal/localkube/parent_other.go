//go:build !linux

package localkube

import "syscall"

func dieWithParent() *syscall.SysProcAttr { return nil }
