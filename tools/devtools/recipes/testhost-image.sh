# Makes the test host's OUT/root.ext4 and OUT/vmlinuz, and the ssh keys that go with them.
source "$(dirname "$0")/bootstrap.sh"

bootstrap --variant=minbase \
    --include=systemd,systemd-sysv,udev,dbus,kmod,openssh-server,e2fsprogs,xfsprogs \
    --include=python3,python3-bpfcc,python3-numpy,python3-systemd \
    --include=bubblewrap,curl,iproute2,less,nftables,numactl,procps,psmisc,strace,zstd \
    --include=busybox-static,conntrack,crun,docker-registry,runsc,skopeo,umoci \
    --customize-hook="$(download_hook '^linux-(image|headers)-[0-9]' linux-{image,headers}-cloud-amd64)"
forget_this_machine

for package in "$work"/linux-*.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar --extract --keep-directory-symlink --directory "$root"
done
chroot "$root" depmod "$(ls "$root/lib/modules")"
cp "$root"/boot/vmlinuz-* "$out/vmlinuz"

cp -r --no-preserve=mode "$(dirname "$0")/testhost-files/." "$root"
mkdir -p "$root"/var/{lib/sandboxd,lib/testhost,log/journal}
chroot "$root" systemctl enable testhost-network.service
# Nothing may wake up in the middle of a measurement.
chroot "$root" systemctl mask {apt-daily,apt-daily-upgrade,dpkg-db-backup,e2scrub_all,fstrim}.timer \
    docker-registry.service e2scrub_reap.service getty.target systemd-logind.service
# The image is complete: spare each boot the first-boot and after-update jobs.
chroot "$root" systemd-machine-id-setup
touch "$root"/{etc,var}/.updated

rm "$root"/etc/ssh/ssh_host_*
ssh-keygen -q -t ed25519 -N '' -C testhost -f "$root/etc/ssh/ssh_host_ed25519_key"
ssh-keygen -q -t ed25519 -N '' -C testhost -f "$out/id"
install -D -m 600 "$out/id.pub" "$root/root/.ssh/authorized_keys"
echo "testhost $(cat "$root/etc/ssh/ssh_host_ed25519_key.pub")" >"$out/known_hosts"

# Readable by its owner alone, since it holds the host key.
umask 077
mke2fs -q -t ext4 -E lazy_itable_init=0 -d "$root" "$out/root.ext4" 16G
