# Makes OUT/layer.tar: all that the container image takes from Debian.
source "$(dirname "$0")/bootstrap.sh"

bootstrap --variant=essential --hook-dir=/usr/share/mmdebstrap/hooks/merged-usr \
    --dpkgopt='path-exclude=/usr/lib/*/gconv/*' \
    --include=python3,python3-bpfcc,python3-numpy,python3-systemd,ca-certificates,netbase \
    --include=bubblewrap,busybox-static,e2fsprogs,mount,nftables \
    --customize-hook="$(download_hook '^linux-headers-[0-9]' linux-headers-cloud-amd64)"
forget_this_machine

# The probes touch no kernel struct, so one kernel's headers serve on every node.
headers=$root/usr/share/sandboxd/headers
mkdir -p "$headers/arch/x86" "$work/headers"
for package in "$work"/linux-headers-*.deb; do
    dpkg-deb --extract "$package" "$work/headers"
done
for tree in "$work"/headers/usr/src/linux-headers-*; do
    cp -a "$tree/include" "$headers"
    cp -a "$tree/arch/x86/include" "$headers/arch/x86"
done
rm -r "$headers"/include/{config,drm,dt-bindings,media,rdma,scsi,soc,sound,video} "$headers"/include/linux/{mfd,platform_data}
cp "$work"/headers/usr/share/doc/linux-headers-*-common/copyright "$headers"

find "$root/dev" "$root/var/log" "$root/var/cache/apt" -mindepth 1 -delete
tar --create --file "$out/layer.tar" --directory "$root" --numeric-owner --sort=name .
