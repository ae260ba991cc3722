package stream

import (
	"cmp"
	"errors"
	"fmt"
	"time"
)

// Config holds a Handler's limits. A zero field takes its default.
type Config struct {
	// MaxResources is how many resources a request may name. The default is 16.
	MaxResources int
	// MaxStreams is how many streams may be open; further requests get 429. As long-running
	// requests they are exempt from the server's own limits. One user may have three quarters of
	// what the others leave, and system:masters and the loopback client are never refused. The
	// default is 1,000.
	MaxStreams int
	// Heartbeat is the longest silence on a stream. The default is 15 seconds.
	Heartbeat time.Duration
	// WriteTimeout is how long a client may hold up a write before it is cut off. The default is a minute.
	WriteTimeout time.Duration
	// MaxDuration is the longest life of a stream, and so of its authorization. Each ends at a
	// random time in the second half of it, and the client resumes. The default is an hour.
	MaxDuration time.Duration
}

func (c Config) complete() (Config, error) {
	err := errors.Join(
		setDefault("MaxResources", &c.MaxResources, 16),
		setDefault("MaxStreams", &c.MaxStreams, 1000),
		setDefault("Heartbeat", &c.Heartbeat, 15*time.Second),
		setDefault("WriteTimeout", &c.WriteTimeout, time.Minute),
		setDefault("MaxDuration", &c.MaxDuration, time.Hour),
	)
	return c, err
}

func setDefault[T int | time.Duration](name string, field *T, value T) error {
	if *field < 0 {
		return fmt.Errorf("stream.Config.%s must not be negative, got %v", name, *field)
	}
	*field = cmp.Or(*field, value)
	return nil
}
