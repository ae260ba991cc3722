package suite

import (
	"fmt"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// cpuTime returns the seconds of CPU that a process has used. It reads the clock that
// clock_getcpuclockid(3) names, since /proc counts only in ticks of 10 ms.
func cpuTime(pid int) (float64, error) {
	const schedulerClock = 2
	var used unix.Timespec
	if err := unix.ClockGettime(^int32(pid)<<3|schedulerClock, &used); err != nil {
		return 0, fmt.Errorf("reading the CPU time of process %d: %w", pid, err)
	}
	return time.Duration(used.Nano()).Seconds(), nil
}

func peakRSS(pid int) (float64, error) {
	return procBytes(fmt.Sprintf("/proc/%d/status", pid), "VmHWM")
}

func procBytes(path, name string) (float64, error) {
	text, err := procField(path, name)
	if err != nil {
		return 0, err
	}
	var kibibytes float64
	_, err = fmt.Sscanf(text, "%f kB", &kibibytes)
	return kibibytes * 1024, err
}

func procField(path, name string) (string, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	for line := range strings.Lines(string(text)) {
		if key, value, _ := strings.Cut(line, ":"); strings.TrimSpace(key) == name {
			return strings.TrimSpace(value), nil
		}
	}
	return "", fmt.Errorf("%s has no field %q", path, name)
}
