package cacher

import (
	"testing"

	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestCachersShareTheDefaultBudgetOnly(t *testing.T) {
	first := newCacher(nil).budget
	expect.Equal(t, "with the default", newCacher([]Option{NewOptions().Option()}).budget == first, true)
	expect.Equal(t, "with one as large", newCacher([]Option{WithMemoryBudget(first.limit)}).budget == first, false)
}
