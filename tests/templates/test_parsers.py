"""Image names, import files, set-up plans and the layer check. Nothing here reaches a registry."""

import codecs
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd import InvalidRequest, Recipe, Step
from sandboxd.cli.sandboxctl.template_list import read_template_list
from sandboxd.model.reference import parse_prefix, parse_reference
from sandboxd.model.units import GIB
from sandboxd.templates.images import Defaults, image_key, plan

DIGEST = "sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("given", "full"),
    [
        ("python", "docker.io/library/python:latest"),
        ("python:3.12", "docker.io/library/python:3.12"),
        ("team/a__b.c-d", "docker.io/team/a__b.c-d:latest"),
        ("index.docker.io/python", "docker.io/library/python:latest"),
        ("docker://Registry.Example:5000/a/b:V1", "registry.example:5000/a/b:V1"),
        ("localhost/a", "localhost/a:latest"),
        (f"[::1]:5000/a:1@{DIGEST}", f"[::1]:5000/a@{DIGEST}"),
    ],
)
def test_a_name_has_one_full_form(given, full):
    assert str(parse_reference(given)) == full


@pytest.mark.parametrize(
    "name", ["", "App", "a b", "a:", "/a", "a/../b", "-a", "a\n", "a@sha256:1", "oci:/a"]
)
def test_other_text_is_no_name(name):
    with pytest.raises(InvalidRequest, match="not the name of an image"):
        parse_reference(name)


@given(st.text("ab1./:-_@A[]", max_size=14))
def test_the_full_form_of_any_name_is_its_own(text):
    try:
        reference = parse_reference(text)
    except InvalidRequest:
        return
    assert parse_reference(str(reference)) == reference


def test_an_allow_list_matches_whole_parts():
    allowed = [parse_prefix("R.example/team/")]
    names = [
        "r.example/team/a",
        "r.example/team",
        "r.example/teams/a",
        "r.example:1/team/a",
        "r.example.x/team/a",
    ]
    assert [parse_reference(name).is_under(allowed) for name in names] == [True, True, False, False, False]
    with pytest.raises(ValueError, match="not a registry"):
        parse_prefix("https://r.example")


def test_only_loopback_goes_without_tls():
    hosts = ["localhost:5000", "127.0.0.2", "[::1]:1", "localhost.example", "127.0.0.1.example", "10.0.0.1"]
    assert [parse_reference(f"{host}/a").on_loopback for host in hosts] == [True] * 3 + [False] * 3


def test_settings_layer_as_image_then_recipe_then_steps():
    image = Defaults({"A": "image", "B": "image"}, "app", "nobody")
    steps = ["first", Step(env={"B": "$A-${B}$C"}, workdir="../x", user="u"), Step(run="second", user="v")]
    (first, second), final = plan(Recipe(env={"A": "recipe"}, setup=steps), image)
    assert first == Step(run="first", env={"A": "recipe", "B": "image"}, workdir="/app")
    assert second == Step(run="second", env={"A": "recipe", "B": "recipe-image"}, workdir="/x", user="v")
    assert (final.env, final.workdir, final.user) == (second.env, "/x", "u")
    assert plan(Recipe(), image)[1].user == "nobody"
    assert plan(Recipe(), Defaults())[1] == Recipe(workdir="/workspace", user="root")


def test_the_key_follows_content_and_not_names():
    def key(**recipe):
        return image_key(Recipe(**recipe), DIGEST, "host")

    assert key(image="a", pool=1, setup=["x"]) == key(image="b", setup=[Step(run="x")])
    others = [key(), key(setup=["x"]), key(setup=[Step(run="x", user="u")]), key(setup_network="internet")]
    assert len(set(others)) == len(others)


ENTRIES = [{"name": "a", "image": "r.example/a:1", "memory": "1G"}, {"image": "r.example/x/b:2", "vcpus": 2}]
FORMS = [
    "".join(json.dumps(it) + "\n" for it in ENTRIES),
    json.dumps(ENTRIES, indent=2),
    "name,image,memory,vcpus,repo\na,r.example/a:1,1G,,ignored\n,r.example/x/b:2,,2\n",
    'sep=;\n"Name"; Image ;memory;vcpus;\na; r.example/a:1 ;1 GiB;;\n\n;r.example/x/b:2;;2;\n;;;;\n',
    "Our images;;;\nExported on 3 May, by hand\n\n"
    "name;image;memory;vcpus\na;r.example/a:1;1G;\n;r.example/x/b:2;;2\n",
]


@pytest.fixture
def read(tmp_path):
    def read(content, **defaults):
        (tmp_path / "list").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_template_list(tmp_path / "list", defaults)[0]

    return read


@pytest.mark.parametrize("text", FORMS)
def test_each_form_of_import_file_reads_alike(read, text):
    expected = {
        "a": Recipe(image="r.example/a:1", memory=GIB, vcpus=4),
        "b-2": Recipe(image="r.example/x/b:2", vcpus=2),
    }
    for saved in (text, codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(), text.encode("utf-16")):
        assert read(saved, vcpus=4) == expected


def test_a_plain_list_names_templates_after_their_images(read):
    listed = read(f"# batch 1\n\nr.example/a\n mine  oci:my layout:v1 \nr.example/a\nr.example/a@{DIGEST}")
    assert [(name, recipe.image) for name, recipe in listed.items()] == [
        ("a", "r.example/a"),
        ("mine", "oci:my layout:v1"),
        ("a-" + "a" * 12, f"r.example/a@{DIGEST}"),
    ]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "names no image"),
        ("x.example/a\ny.example/a", "line 2: 'a' is the name of an earlier entry"),
        ('{"image": "a"}\n{"image": ', "line 2 is not JSON"),
        ('{"image": "a", "memroy": 1}', "line 1: unknown key 'memroy'; did you mean 'memory'"),
        ("image,memory\na,1G\nb,512\n", "line 3: template 'b' cannot have 512 B of memory"),
        ("image,vcpus\na,two\n", "line 2: Expected `int`"),
        ("image,setup\na,echo a,b\n", "line 2 has more cells"),
        ("./a.tar", "line 1: it has no `name`"),
    ],
)
def test_a_bad_import_file_names_the_line(read, text, said):
    with pytest.raises(InvalidRequest) as caught:
        read(text)
    assert said in str(caught.value)


@given(st.lists(st.sampled_from([*'{}[],;:"\n #/a1', "image", "name", "memory", "env", "null"]), max_size=14))
def test_any_import_file_is_read_or_refused(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "any-list"
    path.write_text("".join(pieces))
    try:
        assert all(recipe.image for recipe in read_template_list(path, {})[0].values())
    except InvalidRequest as error:
        assert str(path) in error.message
