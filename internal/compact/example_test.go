package compact_test

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"github.com/crowsnest/crowsnest/internal/compact"
)

func Example() {
	packer := compact.NewPacker()
	packed := packer.Pack("/configmaps/default/paint", &corev1.ConfigMap{Data: map[string]string{"colour": "red"}})

	packed.Unpack().(*corev1.ConfigMap).Data["colour"] = "blue"
	fmt.Println(packed.Unpack().(*corev1.ConfigMap).Data)
	// Output: map[colour:red]
}
