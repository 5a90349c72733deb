# Packs Debian's Docker engine and client as OUT/docker.tar.zst, for `make test-oracle`.
source "$(dirname "$0")/bootstrap.sh"

bootstrap --variant=extract --skip=update \
    --setup-hook='APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get update --error-on=any' \
    --setup-hook="$(download_hook '^(docker\.io|containerd|runc)$' docker.io)"
for package in "$work"/*.deb; do
    dpkg-deb --extract "$package" "$work/packages"
done
tar --create --zstd --file "$out/docker.tar.zst" \
    --directory "$work/packages/usr/sbin" dockerd runc \
    --directory "$work/packages/usr/bin" docker containerd containerd-shim-runc-v2
