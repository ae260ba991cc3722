package cacher

import (
	"fmt"
	"testing"
	"time"

	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestViewersShareOneCountInAnInterval(t *testing.T) {
	var count lastCount
	for _, c := range []struct {
		after time.Duration
		want  bool
	}{{0, true}, {0, false}, {countInterval - 1, false}, {countInterval, true}, {countInterval + 1, false}} {
		expect.Equal(t, fmt.Sprint("a claim after ", c.after), count.claim(viewedAt.Add(c.after)), c.want)
	}
}
