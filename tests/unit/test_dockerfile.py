"""The Dockerfile reader, and .dockerignore."""

import shlex
import subprocess
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandboxd.dockerfile.lines import at_line
from sandboxd.dockerfile.patterns import Ignored
from sandboxd.dockerfile.settings import Copy, MakeFolders, Settings, changed
from sandboxd.dockerfile.stages import read_dockerfile
from sandboxd.dockerfile.words import expand, expand_heredoc, split_words
from sandboxd.errors import InvalidRequest, LimitExceeded
from sandboxd.model.image import ImageConfig

SAMPLE = """\
# syntax=docker/dockerfile:1
ARG OUTER=outer
from base AS First
ARG OUTER UNSET GIVEN=default
ENV A=1 B="two words" C=$A\\
    # a comment, and an empty line, inside an instruction

    D=${GIVEN}/café
ENV OLD form "with" $A
WORKDIR /srv
WORKDIR app/../$OUTER
USER app:staff
SHELL ["/bin/bash", "-ec"]
RUN echo $A \\
  && [ -f x ]
RUN <<EOF
# kept
echo $A \\
EOF
RUN <<-'END' python3 && cat << TWO
\tprint("$A")
\tEND
2
TWO
RUN --network=none <<EOF
#!/bin/awk -f
EOF
COPY --chown=$A --chmod=0750 --from=other a "b c" ../
ADD ["x y.tar", "/opt"]
COPY <<one <<"two" .
'$A' \\$A \\n
one
$A
two
EXPOSE 80 53/UDP 8000-8001
LABEL "a b"=c d=
CMD serve
ENTRYPOINT ["run", "it"]
"""


def follow(data, config=None, **given):
    """The last stage's config, and what it does to files."""
    dockerfile = read_dockerfile(data if isinstance(data, bytes) else data.encode())
    outer = Settings(given=given)
    for instruction in dockerfile.arguments:
        outer.apply(instruction)
    stage, actions = Settings(config or ImageConfig(), given, outer.arguments), []
    for instruction in dockerfile.stages[-1].body:
        with at_line(instruction.line):
            actions.append(stage.apply(instruction))
    return stage.config, list(filter(None, actions))


def test_every_instruction_has_dockers_meaning():
    config, (_, workdir, plain, heredoc, two, script, copy, add, texts) = follow(SAMPLE, GIVEN="g", OTHER="x")
    assert config == ImageConfig(
        env=["A=1", "B=two words", "C=", "D=g/café", "OLD=form with 1"],
        working_dir="/srv/outer",
        user="app:staff",
        shell=["/bin/bash", "-ec"],
        exposed_ports={"80/tcp": {}, "53/udp": {}, "8000/tcp": {}, "8001/tcp": {}},
        labels={"a b": "c", "d": ""},
        cmd=["/bin/bash", "-ec", "serve"],
        entrypoint=["run", "it"],
    )
    assert workdir == MakeFolders(["/srv/outer"])
    assert plain.argv == ["/bin/bash", "-ec", "echo $A   && [ -f x ]"]
    assert plain.env == config.variables | {"OUTER": "outer", "GIVEN": "g"}
    assert (plain.user, plain.workdir, plain.offline, plain.script) == ("app:staff", "/srv/outer", False, "")
    assert heredoc.argv[2] == "# kept\necho $A \\\n"
    assert two.argv[2] == "<<-'END' python3 && cat << TWO\nprint(\"$A\")\nEND\n2\nTWO"
    assert (script.script, script.offline) == ("#!/bin/awk -f\n", True)
    assert copy == Copy(["a", "b c"], {}, "/srv/", "other", "1", 0o750)
    assert add == Copy(["x y.tar"], {}, "/opt", unpack=True)
    assert texts == Copy([], {"one": "'1' $A \\n\n", "two": "$A\n"}, "/srv/outer/")


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "windows-1252"])
def test_it_reads_the_same_however_it_was_saved(encoding, ending):
    assert follow(SAMPLE.rstrip().replace("\n", ending).encode(encoding)) == follow(SAMPLE)


def test_what_a_stage_takes_from_its_base_and_its_arguments():
    base = ImageConfig(cmd=["python"], env=["PATH=/bin", "V=image"])
    config, (run,) = follow('FROM x\nARG V=arg\nENV PATH=/opt:$PATH\nENTRYPOINT ["e"]\nRUN ["a b"]', base)
    assert (config.cmd, run.argv, run.env) == (None, ["a b"], {"PATH": "/opt:/bin", "V": "image"})
    assert follow("ARG HIDDEN=1\nFROM x\nENV A=$HIDDEN")[0].env == ["A="]
    assert follow("# escape=`\nFROM x\nENV A=c:\\b `\n B=`$A")[0].env == ["A=c:\\b", "B=$A"]
    assert changed(base, ["ENV V=$V!", 'CMD ["sh"]']) == ImageConfig(
        cmd=["sh"], env=["PATH=/bin", "V=image!"]
    )
    with pytest.raises(InvalidRequest, match="RUN is no change"):
        changed(base, ["RUN true"])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("RUNN true", "unknown instruction 'RUNN'; did you mean 'run'"),
        ("RUN --mount=type=cache,target=/a --mount=type=ssh true", "RUN --mount is not supported"),
        ("RUN --network=host true", "--network=host is not supported"),
        ("RUN", "has no arguments"),
        ("RUN <<EOF\ntrue", "the heredoc EOF never ends"),
        ('RUN ["\\u0000"]', "NUL"),
        ("ONBUILD RUN true", "ONBUILD is not supported"),
        ("HEALTHCHECK CMD true", "HEALTHCHECK is not supported"),
        ("ADD https://example.com/a /", "a URL"),
        ("COPY --parents a/b /", "--parents is not supported"),
        ("COPY --chmod=u+x a /", "octal"),
        ("COPY --from=$UNSET a /", "--from is empty"),
        ("COPY alone", "a source and a destination"),
        ("ENV A=1 B", "'B' is not NAME=VALUE"),
        ('ENV A="open', 'lacks a closing "'),
        ("ENV A=${B%.*}", "substitution .* is not supported"),
        ('ENV A="${B:?name it}"', "B: name it"),
        ("EXPOSE 70000", "not a port"),
        ("SHELL /bin/bash -c", "not a JSON list"),
        ("FROM y AS ONE", "a stage 'ONE' already"),
        ("FROM y z", "FROM is not understood"),
    ],
)
def test_what_cannot_be_done_is_refused_with_its_line(line, cause):
    with pytest.raises(InvalidRequest, match=f"^Dockerfile line 4: .*{cause}"):
        follow(f"FROM x \\\n  AS one\n\n{line}\n")


@pytest.mark.parametrize(
    "lines",
    [
        "ENV A=x\n" + "ENV A=$A$A\n" * 40,
        "ENV A=" + "${A:-" * 5000,
        "EXPOSE" + " 1-65535" * 5000,
        "#" * (2 << 20),
        "ARG " + " ".join(f"A{number}=1" for number in range(5000)),
    ],
    ids=["doubling", "nesting", "ports", "size", "variables"],
)
def test_a_small_file_cannot_take_much_memory(lines):
    with pytest.raises(LimitExceeded):
        follow("FROM x\n" + lines)


_KEYWORDS = st.sampled_from(
    ["FROM", "RUN", "COPY", "ADD", "ENV", "ARG", "LABEL", "EXPOSE", "WORKDIR", "CMD", "#"]
)
_BITS = [*"ab =\"'\\$[],{}\t\n/é1", "<<", "<<a", "--from=", "--", "${a", ":-", '["a"]', "\\ud800", " AS "]


@settings(max_examples=300)
@given(st.lists(st.tuples(_KEYWORDS, st.lists(st.sampled_from(_BITS), max_size=8).map("".join)), max_size=3))
def test_any_text_is_read_or_refused(lines):
    with suppress(InvalidRequest):
        config, _ = follow("\n".join(["FROM x", *map(" ".join, lines)]))
        assert config.working_dir[:1] in ("", "/") and len(config.variables) == len(config.env or ())


@given(st.lists(st.text(max_size=8), max_size=4))
def test_quoted_words_come_back_as_they_were(words):
    assert [expand(word, {}, "\\") for word in split_words(shlex.join(words), "\\")] == words


_PLAIN = st.sampled_from(
    ["x", "/", "\\$", "\\\\", "$SET/", "${EMPTY}", "$UNSET.", "'$SET\\'", '"\\"$SET\\a\'"']
)
_WORDS = st.recursive(
    _PLAIN,
    lambda inner: (
        st.lists(inner, min_size=2, max_size=3).map("".join)
        | st.builds(
            "${{{}{}{}}}".format,
            st.sampled_from(["SET", "EMPTY", "UNSET"]),
            st.sampled_from([":-", "-", ":+", "+"]),
            inner,
        )
    ),
    max_leaves=6,
)


@settings(max_examples=10)
@given(st.lists(_WORDS, min_size=20, max_size=20))
def test_words_expand_as_in_a_shell(words):
    variables = {"SET": "a $b", "EMPTY": ""}
    script = "".join(f'v={word}; printf "%s\\n" "$v"\n' for word in words)
    said = subprocess.run(
        ["/bin/sh", "-c", script], env=variables, capture_output=True, text=True, check=True
    )
    assert [expand(word, variables, "\\") for word in words] == said.stdout.splitlines()
    assert expand_heredoc('"$SET" \\$ \\x', variables) == '"a $b" $ \\x'


@pytest.mark.parametrize(
    ("lines", "ignored", "kept"),
    [
        ("*.log", "a.log a.log/in", "sub/a.log"),
        ("\ufeff/build/\r\n# build2\r\n", "build build/a", "build2 sub/build"),
        ("**/*.pyc", "a.pyc x/y/a.pyc", "a.py"),
        ("**.md", "a.md x/a.md", "a.txt"),
        ("logs/**", "logs/a logs/a/b", "logs"),
        ("*\n!src\nsrc/tmp?", "a src/tmp1/x", "src src/a"),
        ("[^a]\n\\*", "b *", "a bb"),
        (".", "", "a"),
    ],
)
def test_dockerignore(lines, ignored, kept):
    rules = Ignored(lines.encode())
    assert [path for path in f"{ignored} {kept}".split() if path in rules] == ignored.split()


_PATHS = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join)
_RULES = st.lists(st.sampled_from(["a", "b", "*", "**"]), min_size=1, max_size=3).map("/".join)


@given(st.lists(st.tuples(st.sampled_from(["", "!"]), _RULES).map("".join), max_size=4), _PATHS, _PATHS)
def test_a_folder_that_is_passed_over_holds_nothing_wanted(lines, folder, inside):
    rules = Ignored("\n".join(lines).encode())
    if folder in rules and not rules.may_keep_inside(folder):
        assert f"{folder}/{inside}" in rules
