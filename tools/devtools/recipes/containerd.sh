# Unpacks containerd, runc and a static busybox into OUT/bin, for the node of `make test-k8s`.
source "$(dirname "$0")/bootstrap.sh"

bootstrap --variant=extract --skip=update \
    --setup-hook='APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get update --error-on=any' \
    --setup-hook="$(download_hook '^(containerd|runc|busybox-static)$' containerd busybox-static)"
for package in "$work"/*.deb; do
    dpkg-deb --extract "$package" "$work/packages"
done
mkdir "$out/bin"
cp "$work"/packages/{bin/busybox,usr/sbin/runc,usr/bin/{containerd,containerd-shim-runc-v2,ctr}} "$out/bin"
