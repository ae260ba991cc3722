package localkube

import "syscall"

// childAttributes make the server die with its parent. They keep a terminal's Ctrl-C from it, since
// it would take Stop for a second signal and exit at once.
func childAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
}
