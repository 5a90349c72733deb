# Sourced by every recipe. A recipe runs as root: RECIPE OUT MMDEBSTRAP-ARGUMENT...
set -euo pipefail
umask 022
# With it, mmdebstrap would clamp the times of files that Python's byte code is checked against.
unset SOURCE_DATE_EPOCH

out=$1
work=$out/work
root=$work/root
shift
where=("$@")

finish() {
    rm -rf --one-file-system "$work"
    chown -R --reference="$out" "$out"
}
trap finish EXIT
mkdir "$work"

bootstrap() {
    mmdebstrap --mode=root --format=directory --architectures=amd64 \
        --aptopt='APT::Sandbox::User "root"' \
        --dpkgopt=force-unsafe-io \
        --dpkgopt='path-exclude=/usr/share/doc/*' \
        --dpkgopt='path-include=/usr/share/doc/*/copyright' \
        --dpkgopt='path-exclude=/usr/share/info/*' \
        --dpkgopt='path-exclude=/usr/share/locale/*' \
        --dpkgopt='path-exclude=/usr/share/man/*' \
        "$@" "${where[@]}"
}

# Prints a hook that downloads what the named metapackages lead to, as far as it matches PATTERN.
# Kernels are unpacked, not installed: that spares an initramfs and a compiler.
download_hook() {
    local pattern=$1
    shift
    echo "export APT_CONFIG=\$MMDEBSTRAP_APT_CONFIG && cd \"\$1/..\" && apt-get download" \
        "\$(apt-cache depends --recurse --important $* | grep -E '$pattern')"
}

# mmdebstrap copies these from the machine it runs on.
forget_this_machine() {
    rm -f "$root"/etc/{hostname,resolv.conf,apt/sources.list} \
        "$root"/etc/apt/{sources.list.d/*,apt.conf.d/*mmdebstrap}
    printf '127.0.0.1 localhost\n::1 localhost\n' >"$root/etc/hosts"
}
