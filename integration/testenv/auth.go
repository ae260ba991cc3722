package testenv

import (
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/crowsnest/crowsnest/internal/expect"
)

const (
	// clientUser is who stores and proxies are to etcd, and rootUser who Etcd.Client is.
	clientUser = "client"
	rootUser   = "root"
)

// RestrictTo turns on etcd's authentication, and leaves stores and proxies the right to read and
// write under one prefix only. Etcd.Client keeps every right. The cluster must use mutual TLS.
func (e *Etcd) RestrictTo(prefix string) {
	e.t.Helper()
	if e.certs == nil {
		e.t.Fatal("etcd cannot tell users apart without WithMutualTLS")
	}
	ctx := e.t.Context()
	for _, name := range []string{rootUser, clientUser} {
		_, err := e.Client.RoleAdd(ctx, name)
		expect.NoError(e.t, err)
		_, err = e.Client.UserAddWithOptions(ctx, name, "", &clientv3.UserAddOptions{NoPassword: true})
		expect.NoError(e.t, err)
		_, err = e.Client.UserGrantRole(ctx, name, name)
		expect.NoError(e.t, err)
	}
	_, err := e.Client.RoleGrantPermission(ctx, clientUser, prefix, clientv3.GetPrefixRangeEnd(prefix), clientv3.PermissionType(clientv3.PermReadWrite))
	expect.NoError(e.t, err)
	_, err = e.Client.AuthEnable(ctx)
	expect.NoError(e.t, err)
}
