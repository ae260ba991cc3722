package conn

import (
	"testing"

	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"

	"github.com/crowsnest/crowsnest/internal/expect"
)

func TestOnlyGRPCsOwnCodecIsWrapped(t *testing.T) {
	own := encoding.GetCodecV2(proto.Name)
	expect.Equal(t, "options for gRPC's", len(codecOptions(own)), 1)
	expect.Equal(t, "options for another", len(codecOptions(&codec{own})), 0)
	expect.Equal(t, "options where one of the older kind has taken its place", len(codecOptions(nil)), 0)
}
