# Unpacks Debian's 6.12 cloud kernel, which has VMGenID built in, into OUT/package.
source "$(dirname "$0")/bootstrap.sh"

bootstrap --variant=extract --skip=update \
    --setup-hook='APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get update --error-on=any' \
    --setup-hook="$(download_hook '^linux-image-6\.12\.' linux-image-6.12-cloud-amd64)"
dpkg-deb --extract "$work"/linux-image-*.deb "$out/package"
