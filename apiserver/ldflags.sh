#!/bin/sh
# Prints the linker flags that give a binary its version. The argument is Kubernetes' version.
#
# Crowsnest's version and commit go into the build metadata of Kubernetes' version, which every
# parser of semantic versions accepts and no comparison looks at:
#
#	v1.38.0+crowsnest.v0.1.0.g1a2b3c4d5e6f            at the tag v0.1.0
#	v1.38.0+crowsnest.v0.1.0.dev.g1a2b3c4d5e6f.dirty  at a later commit, with changes
set -eu
kubernetes=$1

version=v0.0.0.dev commit='' state='' date=1970-01-01T00:00:00Z
# A copy without history may lie inside some other repository, whose commit is not ours.
if [ -e ../.git ] && commit=$(git rev-parse HEAD); then
	version=$(git describe --tags --match 'v[0-9]*' --exact-match 2>/dev/null) ||
		version=$(git describe --tags --match 'v[0-9]*' --abbrev=0 2>/dev/null || echo v0.0.0).dev
	version=$version.g$(printf %.12s "$commit") state=clean
	if [ -n "$(git status --porcelain)" ]; then
		version=$version.dirty state=dirty
	fi
	date=$(TZ=UTC git log -1 --no-show-signature --format=%cd --date=format-local:%Y-%m-%dT%H:%M:%SZ)
fi
# client-go cuts the version in its user agent at the first hyphen, so there must be none before or in ours.
metadata=+crowsnest.$(printf %s "$version" | tr -c 'A-Za-z0-9' .)
minor=${kubernetes#v1.}

printf -- '-X %s ' \
	"k8s.io/component-base/version.gitVersion=$kubernetes$metadata" \
	"k8s.io/component-base/version.gitMajor=1" \
	"k8s.io/component-base/version.gitMinor=${minor%%.*}" \
	"k8s.io/component-base/version.gitCommit=$commit" \
	"k8s.io/component-base/version.gitTreeState=$state" \
	"k8s.io/component-base/version.buildDate=$date" \
	"k8s.io/client-go/pkg/version.gitVersion=${kubernetes%%-*}$metadata" \
	"k8s.io/client-go/pkg/version.gitCommit=$commit" \
	"github.com/crowsnest/crowsnest/internal/telemetry.linkedVersion=$version"
