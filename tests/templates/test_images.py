"""Templates from container images, on the bubblewrap backend."""

import gzip
import json
import os
import random
import subprocess

import pytest

from sandboxd import Client, Forbidden, HostOverloaded, InvalidRequest, Recipe, Step, TemplateError
from tests.support import images
from tests.support.images import Image, entry, hard_link, marked, symlink, tar
from tests.support.local import BIN, SANDBOXES_TOKEN, free_port
from tests.support.registry import Registry
from tests.support.waiting import wait_for

needs_root = pytest.mark.skipif(os.geteuid(), reason="an ordinary user's sandboxes have only one user")


def build(client, name="t", **recipe):
    return client.build_template(name, Recipe(**{"pool": 0, **recipe}))


def mark_of(client, template="t"):
    with client.create(template) as box:
        return box.read("/mark").decode()


def ctl(daemon, *arguments, **options):
    argv = [BIN / "sandboxctl", *map(str, arguments)]
    return subprocess.run(argv, env=daemon.env, capture_output=True, text=True, **options)


@needs_root
def test_all_that_an_image_says_survives(daemon, client, registry):
    image = images.detailed()
    info = build(client, image=registry.push("app:1", image))
    assert info.recipe.digest == image.digest
    with client.create("t") as box:
        images.check_detailed(box)
    (own,) = daemon.store.glob("images/layer-*/files/srv/app/own")
    assert os.getxattr(own, "user.kind") == b"x"


def test_a_missing_workdir_and_volumes_are_made_inside_the_root(client, registry, tmp_path):
    links = symlink("absolute", str(tmp_path)), symlink("up", "../" * 20 + "data"), symlink("loop", "loop")
    volumes = {path: {} for path in ("/absolute/volume", "up/volume", "/loop/volume", "/mark/volume", "/a\0")}
    image = marked("m", *links, settings={"WorkingDir": "/made/here", "Volumes": volumes})
    build(client, image=registry.push("app:1", image))
    with client.create("t") as box:
        result = box.exec(["stat", "-c", "%u %a", ".", f"{tmp_path}/volume", "/data/volume"])
    assert result.stdout == b"0 755\n" * 3
    assert not (tmp_path / "volume").exists()


def test_the_command_line_uploads_layouts_and_archives(daemon, client, tmp_path):
    one, two = marked("one"), marked("two")
    images.write_layout(tmp_path / "layout", v1=one, v2=two)
    (tmp_path / "saved.tar").write_bytes(images.docker_archive(v1=one, v2=two))
    (tmp_path / "one.tar.gz").write_bytes(gzip.compress(images.oci_archive(v1=one), 1))
    for source, mark in (
        ("oci:layout:v2", "two"),
        ("one.tar.gz", "one"),
        ("docker-archive:saved.tar:app:v2", "two"),
    ):
        done = ctl(daemon, "template", "build", "t", "--image", source, "--pool", 0, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        assert mark_of(client) == mark
    with pytest.raises(InvalidRequest, match="holds 2 images; name one of: v1, v2"):
        client.upload_image(tmp_path / "layout")
    with pytest.raises(TemplateError, match="holds 2 images; name one of: app:v1, app:v2"):
        build(client, image=client.upload_image(tmp_path / "saved.tar"))


@pytest.mark.parametrize("form", ["layout", "oci.tar", "saved.tar.gz"])
def test_an_upload_sends_only_what_the_host_lacks(daemon, client, tmp_path, form):
    base = tar(entry("padding", random.Random(form).randbytes(1 << 20)))

    def upload(mark):
        image, path, sent = Image([base, *marked(mark).layers]), tmp_path / f"{mark}-{form}", []
        if form == "layout":
            images.write_layout(path, v1=image)
        elif form == "oci.tar":
            path.write_bytes(images.oci_archive(v1=image))
        else:
            path.write_bytes(gzip.compress(images.docker_archive(v1=image), 1))
        before = sum(it.stat().st_size for it in daemon.store.glob("roots/*"))
        name = client.upload_image(path, progress=lambda *counts: sent.append(counts))
        assert (
            sent[-1][0]
            == sent[-1][1]
            == sum(it.stat().st_size for it in daemon.store.glob("roots/*")) - before
        )
        return name, sent[-1][0]

    assert upload("first")[1] > 1 << 20
    name, size = upload("second")
    assert size < 16 << 10
    build(client, image=name)
    assert mark_of(client) == "second"


def test_a_damaged_layout_is_refused_as_it_is_uploaded(client, tmp_path):
    image = marked("never sent whole").damage(flip)
    with pytest.raises(TemplateError, match=f"damaged or cut short: its blob {image.names[-1][7:19]}"):
        client.upload_image(images.write_layout(tmp_path, v1=image))
    (tmp_path / f"blobs/sha256/{image.names[0][7:]}").unlink()
    with pytest.raises(InvalidRequest, match=f"cannot read .*{image.names[0][7:]}: No such file"):
        client.upload_image(tmp_path)


def test_an_image_needs_no_shell_and_may_be_zstd_or_for_several_platforms(client, registry):
    def zstd(layer):
        return subprocess.run(["zstd", "-1"], input=layer, capture_output=True, check=True).stdout

    bare = Image([tar(entry("echo", images.BUSYBOX.read_bytes()))], compress=zstd, suffix="+zstd")
    build(client, image=registry.push("bare:1", marked("arm", architecture="arm64"), bare))
    with client.create("t") as box:
        assert box.exec(["/echo", "hello"]).stdout == b"hello\n"
        assert box.exec("true").exit_code == 127


@needs_root
def test_what_set_up_does_to_files_is_in_every_sandbox(client, registry):
    files = client.upload_root([gzip.compress(tar(entry("src/a.txt", b"copied"), symlink("b", "src/a.txt")))])
    setup = [
        "id -u >/who; rm /data/kept; mv /opaque /moved; sleep 6000 & echo $! >/pid",
        "while kill -0 $(cat /pid); do sleep 0.01; done",
        Step(env={"PATH": "/opt/bin:$PATH", "PRICE": "$$5"}, workdir="sub"),
        Step(copy=files, user="app"),
        Step(run='echo "$ONCE $PATH" >seen', user="app", env={"ONCE": "once"}),
    ]
    build(client, image=registry.push("app:1", images.detailed()), setup=setup, user="root")
    script = 'cat /who b seen; ls /data /moved; stat -c %u seen src/a.txt; echo "$ONCE$PRICE $PWD"; rm /who'
    expected = "0 copiedonce /opt/bin:/bin /data: /moved: new 1000 1000 $5 /srv/app/sub"
    for _ in range(2):
        with client.create("t") as box:
            assert box.exec(script).stdout.decode().split() == expected.split()


def test_a_failed_step_is_named_and_the_older_template_serves_on(daemon, client, registry):
    reference = registry.push("app:2", marked("old"))
    build(client, image=reference)
    with pytest.raises(TemplateError, match=r"step 2 of 2 \(echo oops.*exited with 3: oops"):
        build(client, image=reference, setup=["echo new >/mark", "echo oops >&2; exit 3"])
    assert mark_of(client) == "old"
    daemon.configure("timeouts.setup = 0.2")
    with pytest.raises(TemplateError, match=r"timeouts\.setup"):
        build(client, image=reference, setup=["sleep 600"])


def test_a_rebuild_replaces_the_pool_and_leaves_leases_alone(daemon, client, registry):
    first = build(client, image=registry.push("moving:latest", marked("before")), pool=1)
    with client.create("t") as old:
        build(client, image=registry.push("moving:latest", marked("after")), pool=1)
        assert (mark_of(client), old.exec("cat /mark").stdout) == ("after", b"before")
    wait_for(lambda: f"images/{first.key}" not in daemon.files(), "the old image to go")


def flip(data):
    return data[:40] + bytes([data[40] ^ 1]) + data[41:]


BAD = {
    "corrupt": (lambda _: marked("corrupt").damage(flip), "damaged or cut short"),
    "truncated": (lambda _: marked("short").damage(lambda data: data[:-30]), "damaged or cut short"),
    "no-tar": (lambda _: Image([b"not a tar archive" * 99]), "damaged or cut short"),
    "arm": (lambda _: marked("arm", architecture="arm64"), "architecture linux/arm64"),
    "dots": (lambda out: marked("", entry(f"{'../' * 20}{out}/x")), "layer 2 points outside its root"),
    "symlink": (lambda out: marked("", symlink("a", str(out)), entry("a/x")), "outside its root, at 'a/x'"),
    "hard-link": (lambda out: marked("", hard_link("a", f"{'../' * 20}{out}/secret")), "outside its root"),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_image_gets_a_clear_error_and_leaves_the_store_as_it_was(
    daemon, client, registry, tmp_path, kind
):
    (tmp_path / "secret").touch()
    make, said = BAD[kind]
    image = make(tmp_path)

    def files():
        """A sound layer stays, for the next image that has it."""
        return {name for name in daemon.files() if not name.startswith("images/layer-")}

    wait_for(lambda: not any(name.startswith(("work", "images")) for name in files()), "no image")
    before = files()
    for source in (registry.push(f"{kind}:1", image), client.upload_root([images.oci_archive(v1=image)])):
        with pytest.raises(TemplateError, match=said) as caught:
            build(client, image=source)
        assert "\n" not in str(caught.value) and str(daemon.store) not in str(caught.value)
    assert files() == before
    assert [(path.name, path.stat().st_nlink) for path in tmp_path.iterdir()] == [("secret", 1)]


@pytest.mark.parametrize(
    ("archive", "said"),
    [
        (lambda: images.docker_archive(v1=marked(""))[:100_000], "damaged or cut short"),
        (
            lambda: images.docker_archive(v1=marked("right")).replace(b"right", b"wrong"),
            "damaged or cut short",
        ),
        (lambda: b"", "damaged or cut short"),
        (images.shell_layer, "neither an OCI archive nor from `docker save`"),
    ],
)
def test_a_bad_archive_gets_a_clear_error(daemon, client, archive, said):
    upload = client.upload_root([archive()])
    with pytest.raises(TemplateError, match=said):
        build(client, image=upload)
    assert f"roots/{upload[7:]}.tar" not in daemon.files()


def test_no_caller_makes_the_daemon_read_a_path_of_the_host(client, tmp_path):
    image = marked("private")
    layout = images.write_layout(tmp_path / "layout", v1=image)
    for recipe in ({"image": f"oci:{layout}"}, {"image": str(layout)}, {"rootfs": "/etc/passwd"}):
        with pytest.raises(InvalidRequest):
            build(client, **recipe)
    with pytest.raises(InvalidRequest):
        build(client, image="127.0.0.1:1/a", setup=[Step(copy="/etc/passwd")])
    with pytest.raises(InvalidRequest):
        client.create(image=f"oci:{layout}")
    files = images.layout_files(v1=image)
    links = [symlink(name, str(layout / name)) for name in files if name.startswith("blobs")]
    with pytest.raises(TemplateError, match="no such file"):
        build(client, image=client.upload_root([tar(entry("index.json", files["index.json"]), *links)]))


def test_a_create_may_name_an_image_only_where_the_operator_allows_it(daemon, client, registry):
    allowed, closed = registry.push("open/a:1", marked("open")), registry.push("opener/a:1", marked("closed"))
    with Client(daemon.tcp_url, SANDBOXES_TOKEN) as trainer:
        with trainer.create(image=allowed) as box:
            assert (box.read("/mark"), box.info.template) == (b"open", allowed)
        for call in (lambda: trainer.create(image=closed), lambda: trainer.prefetch([closed])):
            with pytest.raises(Forbidden, match=r"images\.registries"):
                call()
        with pytest.raises(TemplateError, match="manifest unknown"):
            trainer.create(image=f"{allowed}0")
        daemon.configure('images.memory = "200M"')
        assert trainer.create_group(allowed, 2)[1].info.memory == 200 << 20


def test_a_digest_gets_no_image_that_its_repository_lacks(daemon, client, registry):
    private, public = marked("private"), marked("public")
    build(client, image=registry.push("private:1", private), memory=1 << 30, disk=8 << 30)
    repository = registry.push("open/borrower:1", public).removesuffix(":1")
    with Client(daemon.tcp_url, SANDBOXES_TOKEN) as trainer:
        with pytest.raises(TemplateError, match="manifest unknown"):
            trainer.create(image=f"{repository}@{private.digest}")
        assert mark_of(trainer, f"{repository}@{public.digest}") == "public"


def test_a_registry_that_is_down_is_an_error_to_retry(daemon, client):
    client.import_templates({"t": Recipe(image=f"127.0.0.1:{free_port()}/a:1")})
    with pytest.raises(HostOverloaded, match="connection refused"):
        client.create("t")


def test_credentials_come_from_a_login_file(daemon, client, tmp_path):
    with Registry("secret") as private:
        reference = private.push("a:1", marked("private"))
        with pytest.raises(TemplateError, match="docker login"):
            build(client, image=reference)
        (tmp_path / "auth").write_text(
            json.dumps({"auths": {private.address: {"auth": private.credentials}}})
        )
        daemon.configure(f'images.auth_file = "{tmp_path}/auth"')
        build(client, image=reference)
    assert mark_of(client) == "private"
