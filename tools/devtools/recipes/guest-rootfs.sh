# Makes OUT/python.tar, the root files of the python template.
source "$(dirname "$0")/bootstrap.sh"

# git is left to a template's set-up: with Perl, which it needs, it would add half to the size.
bootstrap --variant=apt \
    --include=python3,python3-distutils,python3-lib2to3,python-is-python3,python3-pip \
    --include=tzdata,netbase,ca-certificates,procps,iproute2,mount,sudo
forget_this_machine

suite=$(sed -n 's/^VERSION_CODENAME=//p' "$root/usr/lib/os-release")
cat >"$root/etc/apt/sources.list" <<END
deb http://deb.debian.org/debian $suite main
deb http://deb.debian.org/debian-security $suite-security main
END
# A sandbox is used once, so pip may install into the system's Python.
rm "$root"/usr/lib/python3.*/EXTERNALLY-MANAGED
# setuptools' hook would run at every start of Python.
rm -f "$root"/usr/lib/python3/dist-packages/*.pth

chroot "$root" useradd --create-home --uid 1000 --user-group --shell /bin/bash user
chmod 755 "$root/home/user"
install -m 440 <(echo 'user ALL=(ALL:ALL) NOPASSWD: ALL') "$root/etc/sudoers.d/user"

chroot "$root" sh -c 'python3 -m compileall -q /usr/lib/python3.*'
find "$root/dev" "$root/var/log" "$root/var/cache/apt" -mindepth 1 -delete
tar --create --file "$out/python.tar" --directory "$root" --numeric-owner --sort=name .
