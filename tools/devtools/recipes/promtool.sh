# Unpacks promtool into OUT, to check the chart's alerts. conda-forge's Prometheus comes without it.
source "$(dirname "$0")/bootstrap.sh"

bootstrap --variant=extract --skip=update \
    --setup-hook='APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get update --error-on=any' \
    --setup-hook="$(download_hook '^prometheus$' prometheus)"
dpkg-deb --extract "$work"/prometheus_*.deb "$work/package"
cp "$work/package/usr/bin/promtool" "$out"
