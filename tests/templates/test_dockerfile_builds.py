"""Dockerfiles, built through Docker's two clients and through sandboxctl."""

import gzip
import io
import os
import subprocess

import pytest
from docker.errors import BuildError

from tests.support.images import Image, entry, folder, marked, shell_layer, symlink, tar
from tests.support.local import BIN
from tests.support.waiting import wait_for

_BASE = tar(
    *(symlink(f"bin/{name}", "busybox") for name in ("find", "sort", "ln", "head", "od")),
    entry("etc/group", b"root:x:0:\napp:x:1000:\nstaff:x:50:\n", mode=0o644),
    folder("usr/lib"),
    symlink("lib", "usr/lib"),
    folder("tmp", mode=0o1777),
)
_RANDOM = "head -c8 /dev/urandom | od -x"


@pytest.fixture(scope="module")
def base(registry):
    return registry.push("open/base:v1", Image([shell_layer(), _BASE], {"Cmd": ["sh"], "Env": ["PATH=/bin"]}))


def write(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        (root / name).chmod(0o644)
    return root


def listing(docker, image, *paths):
    script = 'find "$@" | sort | while read -r path; do stat -c "%n %u:%g %a" "$path"; done'
    return docker(
        "run", "--rm", "-u", "0", "--entrypoint", "sh", image, "-c", script, "sh", *paths
    ).splitlines()


def test_stages_arguments_and_heredocs_from_stdin(docker, client, base):
    dockerfile = f"""
        ARG BASE
        FROM --platform=$BUILDPLATFORM {base} AS builder
        ARG WORD=default
        WORKDIR /build
        RUN <<EOF
echo $WORD >made
ln -s made link
sleep 1000 &
EOF
        FROM {base} AS unused
        RUN exit 1
        FROM $BASE
        COPY --from=builder /build/link /build/m* /opt/
        COPY <<-"EOF" /opt/text
\t$WORD
\tEOF
        ENV PATH=/opt:${{PATH:-}} PRICE=\\$5
        USER app
        WORKDIR /home/app
        RUN <<EOF
#!/bin/sh -e
id -u >id
EOF
        SHELL ["/bin/sh", "-ec"]
        LABEL from=file
        EXPOSE 8000
        ENTRYPOINT ["sh", "-c"]
        CMD ["cat id /opt/link /opt/made /opt/text; echo $PATH $PRICE $WORD; ls -d /build || :"]
    """
    options = ("--build-arg", f"BASE={base}", "--build-arg", "WORD=given", "--label", "from=flag")
    image = docker("build", "-q", *options, "-", stdin=dockerfile.encode())
    assert docker("run", "--rm", image).split() == ["1000", "given", "given", "$WORD", "/opt:/bin", "$5"]
    config = docker.py.images.get(image).attrs["Config"]
    assert (config["Labels"], config["ExposedPorts"]) == ({"from": "flag"}, {"8000/tcp": {}})
    docker("build", "--target", "builder", "-t", "part", *options, "-", stdin=dockerfile.encode())
    assert docker("run", "--rm", "part", "cat", "made") == "given"
    relabelled = docker("build", "-q", "-", stdin=f"FROM {base}\nLABEL a=b".encode())
    assert docker.py.images.get(relabelled).attrs["RepoDigests"] == []
    assert client.list() == [] and all(it.name.startswith("docker.") for it in client.templates())


def test_copy_and_add_put_files_where_docker_does(docker, client, base, tmp_path):
    dockerfile = f"""FROM {base}
        COPY --chown=app:staff --chmod=750 src /out/tree
        COPY a.txt /out/renamed
        COPY *.txt link /tmp
        ADD pack.tgz a.txt /out/added/
        COPY root /
        COPY . /context
    """
    pack = gzip.compress(tar(folder("in", uid=7), entry("in/file", uid=7, gid=8, mode=0o600)))
    files = {"a.txt": "a", "b.txt": "b", "src/sub/c": "c", "root/lib/d": "d", "pack.tgz": pack, "x.log": ""}
    write(tmp_path, files | {"Dockerfile": dockerfile, ".dockerignore": "*.log\nDockerfile\n.dockerignore"})
    (tmp_path / "link").symlink_to("/src/../b.txt")
    image, _ = docker.py.images.build(path=str(tmp_path), tag="copied")
    assert listing(docker, "copied", "/out", "/tmp", "/lib", "/usr/lib") == [
        "/lib 0:0 777",
        "/out 1000:50 755",
        "/out/added 0:0 755",
        "/out/added/a.txt 0:0 644",
        "/out/added/in 7:0 755",
        "/out/added/in/file 7:8 600",
        "/out/renamed 0:0 644",
        "/out/tree 1000:50 755",
        "/out/tree/sub 1000:50 750",
        "/out/tree/sub/c 1000:50 750",
        "/tmp 0:0 1777",
        "/tmp/a.txt 0:0 644",
        "/tmp/b.txt 0:0 644",
        "/tmp/link 0:0 644",
        "/usr/lib 0:0 755",
        "/usr/lib/d 0:0 644",
    ]
    said = docker(
        "run", "--rm", image.id, "sh", "-c", "ls -A /context; readlink /context/link; cat /tmp/link"
    )
    assert said.split() == ["a.txt", "b.txt", "link", "pack.tgz", "root", "src", "/src/../b.txt", "b"]


def test_a_step_runs_again_only_when_what_it_uses_has_changed(docker, client, base, daemon, tmp_path):
    dockerfile = f"""FROM {base}
        RUN {_RANDOM} >/first
        FROM {base}
        COPY --from=0 /first /
        COPY input /
        ARG A
        RUN {_RANDOM} >/second
    """
    write(tmp_path, {"Dockerfile": dockerfile, "input": "1"})

    def build(*options):
        image = docker("build", "-q", *options, tmp_path)
        return image, *client.run("cat /first /second", template=f"docker.{image[7:]}").stdout.splitlines()[
            ::2
        ]

    def same(built):
        return [one == other for one, other in zip(first, built, strict=True)]

    first = build()
    daemon.restart()
    (unused := daemon.store / "roots" / f"{'0' * 64}.tar").touch()
    for upload in unused.parent.iterdir():
        os.utime(upload, (1, 1))
    docker("pull", base)  # which sweeps old uploads
    wait_for(lambda: not unused.exists())
    os.utime(tmp_path / "input", (1, 1))
    assert build() == first
    assert same(build("--build-arg", "A=1")) == [False, True, False]
    write(tmp_path, {"input": "2"})
    assert same(build()) == [False, True, False]
    assert same(build("--no-cache")) == [False, False, False]


def test_an_image_from_scratch_needs_no_program_to_be_built(docker, client, base, tmp_path):
    dockerfile = f"""FROM scratch
        COPY --from={base} /bin/cat /
        VOLUME /data
        COPY a /a/b
        COPY --from={base} / /
    """
    image = docker("build", "-q", "-f", "-", write(tmp_path, {"a": "hello"}), stdin=dockerfile.encode())
    assert docker("run", "--rm", image, "sh", "-c", "ls -d /data; /cat /a/b").split() == ["/data", "hello"]


def test_a_failed_build_says_where_and_why_and_leaves_nothing(docker, client, base, registry, daemon):
    def fails(lines, *options):
        return docker.fails("build", "-t", "never", *options, "-", stdin=f"FROM {base}\n{lines}".encode())

    said = fails("RUN echo $((6 * 7)) >&2; exit 3", "-q")
    assert "\n42\n" in said and "line 2: The command" in said and "returned a non-zero code: 3" in said
    assert "line 2: the context has no file 'absent'" in fails("COPY absent /")
    assert "line 2: " in (said := fails("COPY --chown=nobody Dockerfile /")) and "no such user" in said
    assert f"line 2: {base} has no file '/absent'" in fails(f"COPY --from={base} /absent /")
    closed = registry.push("closed/app:v1", marked("closed"))
    assert "line 2: this host does not take" in fails(f"FROM {closed}")
    assert "does not support the build option extrahosts" in fails("", "--add-host", "a:127.0.0.1")
    cut = tar(entry("Dockerfile", b"FROM scratch"), entry("last", bytes(100)))[:1600]
    assert "not a whole tar archive" in docker.fails("build", "-", stdin=cut)
    assert "DOCKER_BUILDKIT=0" in docker.fails("pull", "moby/buildkit:buildx-stable-1")
    with pytest.raises(BuildError, match=r"line 3: .*non-zero code: 1"):
        docker.py.images.build(fileobj=io.BytesIO(f"FROM {base}\nUSER app\nRUN mkdir /a".encode()))

    with docker.spawn("build", "-", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as abandoned:
        abandoned.stdin.write(f"FROM {base}\nRUN echo begun; sleep 1000".encode())
        abandoned.stdin.close()
        assert b"begun\n" in abandoned.stdout
        abandoned.kill()
    wait_for(lambda: not client.list() and len(client.templates()) == 2)
    wait_for(lambda: not any(name.startswith("work/") for name in daemon.files()))
    assert [image.tags for image in docker.py.images.list()] == [[base]]


def test_sandboxctl_builds_a_template_from_any_registry(client, daemon, registry, tmp_path):
    closed = registry.push("closed/app:v1", marked("base"))
    dockerfile = f"FROM {closed}\r\nARG A\r\nWORKDIR /app\r\nCOPY . .\r\nRUN echo $A >a\r\nENV B=2 C=2\r\n"
    write(tmp_path, {"Dockerfile": dockerfile, "skip/x": "", "skip/y": "", ".dockerignore": "skip\n!skip/y"})
    options = ("--build-arg", "A=1", "-e", "C=3", "--setup", "echo 4 >d")
    argv = [BIN / "sandboxctl", "template", "build", "app", "--dockerfile", tmp_path, *options]
    done = subprocess.run(argv, env=daemon.env, capture_output=True, text=True)
    assert done.returncode == 0 and "Step 5/6 : RUN echo $A >a" in done.stderr, done.stderr
    said = client.run("cat a; echo $B $C; cat d; ls -A . skip", template="app").stdout.decode()
    assert " ".join(said.split()) == "1 2 3 4 .: .dockerignore Dockerfile a d skip skip: y"
    assert [info.name for info in client.templates()] == ["app"]
