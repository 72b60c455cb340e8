#!/usr/bin/env bash
# tests/cluster/build_image.sh [buildah's build flags]: builds the image that test_image.py runs, as root, with
# neither a Docker engine nor a registry. It downloads packages, which is why it is no test itself.
set -euo pipefail
cd "$(dirname "$0")/../.."
export BUILDAH_ISOLATION=chroot

if ! buildah inspect --type image localhost/samestep-base >/dev/null 2>&1; then
    base=$(mktemp -d)
    trap 'rm -rf "$base"' EXIT
    chmod 755 "$base"
    debootstrap --variant=minbase --include=ca-certificates bookworm "$base" >/dev/null
    # Behind a proxy, pip needs this host's certificates and settings. The Dockerfile itself does not.
    cp /etc/ssl/certs/ca-certificates.crt "$base/usr/local/share/host-certificates.pem"
    if index=$(python3 -m pip config get global.index-url 2>/dev/null); then
        printf '[global]\nindex-url = %s\n' "$index" >"$base/etc/pip.conf"
    fi
    container=$(buildah from scratch)
    buildah add --quiet "$container" "$base" / >/dev/null
    buildah config --env PIP_CERT=/usr/local/share/host-certificates.pem \
        --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
    buildah commit --quiet --rm "$container" localhost/samestep-base
fi
buildah bud --layers --pull-never --build-arg BASE=localhost/samestep-base --tag localhost/samestep "$@" .
