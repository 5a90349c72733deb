# Unpacks Debian's build of systemd's Python binding into OUT/systemd.
source "$(dirname "$0")/bootstrap.sh"

bootstrap --variant=extract --skip=update \
    --setup-hook='APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get update --error-on=any' \
    --setup-hook="$(download_hook '^python3-systemd$' python3-systemd)"
dpkg-deb --extract "$work"/python3-systemd_*.deb "$work/package"
mv "$work/package/usr/lib/python3/dist-packages/systemd" "$out"
rm -rf "$out/systemd/test"
cp "$work/package/usr/share/doc/python3-systemd/copyright" "$out/systemd"
