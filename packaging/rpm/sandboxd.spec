# `make rpm` stages the files and defines the macros that are not defined here.

# The files are final: nothing is stripped, compiled or rewritten.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w9.zstdio
%global _buildhost sandboxd.example
# The bundled libraries are private, and those that numpy brings are not the system's to provide.
%global __provides_exclude_from ^/usr/(lib|share)/sandboxd/
%global __requires_exclude_from ^/usr/share/
%global __requires_exclude ^(lib.*-[0-9a-f]{8}[-.].*|python.*dist.*|python.abi..*)$

Name:           sandboxd
Version:        %{sandboxd_version}
Release:        1
Summary:        Recycled Firecracker microVMs for reinforcement-learning rollouts
License:        Apache-2.0 AND MIT AND BSD-3-Clause AND ISC AND LGPL-2.1-or-later
Group:          System Environment/Daemons
Packager:       %{maintainer}
ExclusiveArch:  x86_64
Requires:       python%{python_version}, e2fsprogs, gzip, tar, util-linux
Requires:       systemd
Requires(post): systemd
Requires(preun): systemd
Recommends:     sandboxd-guest, nftables, ca-certificates, python3-bcc

%description
A daemon that keeps a warm pool of jailed microVMs and leases them over HTTP,
with the sandboxctl and labsweep commands.

Firecracker and its jailer are not included: `sandboxctl setup` fetches them.

%package guest
Summary:        Guest kernel and root files for sandboxd's python template
License:        GPL-2.0-only AND GPL-3.0-or-later AND LGPL-2.1-or-later AND Python-2.0
Group:          System Environment/Daemons
AutoReqProv:    no

%description guest
Debian's cloud kernel in the form that Firecracker boots, the modules that a
microVM needs, and a small Debian root with Python %{python_version}.

%prep

%build

%install
cp --archive --link %{staged}/. %{buildroot}

%post
systemd-sysusers sandboxd.conf
# A first install starts nothing, as Firecracker may be missing.
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
fi

%preun
if [ "$1" -eq 0 ]; then
    systemctl --no-reload disable sandboxd.service || :
    if [ -d /run/systemd/system ]; then
        systemctl stop sandboxd.service sandboxd-holder.service sandboxd.slice || :
    fi
fi

%postun
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    # On an upgrade, once the old files are gone. Never the holder: the sandboxes live in it.
    if [ "$1" -ge 1 ]; then
        systemctl try-restart sandboxd.service ||
            echo "sandboxd did not start again; see 'journalctl -u sandboxd'" >&2
    fi
fi

%files
%license /usr/share/licenses/sandboxd
%doc /usr/share/doc/sandboxd
%dir /etc/sandboxd
%dir /etc/sandboxd/conf.d
%config(noreplace) /etc/sandboxd/sandboxd.toml
/usr/bin/*
/usr/lib/sandboxd
/usr/lib/systemd/system/*
/usr/lib/sysusers.d/sandboxd.conf
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
/usr/share/man/man1/*

%files guest
%license /usr/share/licenses/sandboxd-guest
/usr/share/sandboxd

%changelog
* %{release_date} %{maintainer} - %{sandboxd_version}-1
- The repository's history has the changes.
