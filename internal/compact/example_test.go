package compact_test

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"github.com/crowsnest/crowsnest/internal/compact"
)

func Example() {
	const key = "/configmaps/default/paint"
	packer := compact.NewPacker(func(err error) { fmt.Println(err) })
	packed := packer.Pack(key, &corev1.ConfigMap{Data: map[string]string{"colour": "red"}}, nil)

	packed.Unpack(key).(*corev1.ConfigMap).Data["colour"] = "blue"
	fmt.Println(packed.Unpack(key).(*corev1.ConfigMap).Data)
	// Output: map[colour:red]
}
