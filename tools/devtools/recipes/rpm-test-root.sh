# Makes OUT/root.tar, to install the rpms into. Like Amazon Linux's, its Python 3.11 has no numpy and no systemd binding.
source "$(dirname "$0")/bootstrap.sh"

bootstrap --variant=essential --include=python3.11,systemd,bubblewrap,mount,procps,libstdc++6
forget_this_machine
find "$root/dev" -mindepth 1 -delete
tar --create --file "$out/root.tar" --directory "$root" --numeric-owner .
