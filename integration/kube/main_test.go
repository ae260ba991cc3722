//go:build kube

package kube

import (
	"testing"

	"github.com/crowsnest/crowsnest/integration/testenv"
	"github.com/crowsnest/crowsnest/integration/testenv/program"
)

const binary = "../../bin/crowsnest-apiserver"

func TestMain(m *testing.M) {
	program.Require("kubectl", "kube-controller-manager", "curl")
	testenv.SetParallelism(4)
	testenv.Main(m)
}
