# Makes OUT/python.tar, the root files of the python template.
source "$(dirname "$0")/bootstrap.sh"

bootstrap --variant=essential \
    --include=python3,python3-distutils,python3-lib2to3,tzdata,netbase,ca-certificates \
    --include=procps,iproute2,mount
forget_this_machine

echo 'user:x:1000:1000::/home/user:/bin/bash' >>"$root/etc/passwd"
echo 'user:x:1000:' >>"$root/etc/group"
cp -a "$root/etc/skel" "$root/home/user"
chown -R 1000:1000 "$root/home/user"

chroot "$root" sh -c 'python3 -m compileall -q /usr/lib/python3.*'
find "$root/dev" "$root/var/log" "$root/var/cache/apt" -mindepth 1 -delete
tar --create --file "$out/python.tar" --directory "$root" --numeric-owner --sort=name .
