"""E2B's description of a build, as a recipe."""

import secrets
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from sandboxd.api.e2b.calls import unsupported
from sandboxd.api.e2b.guest import HOME, USER
from sandboxd.errors import InvalidRequest
from sandboxd.model.template import Recipe, Step
from sandboxd.model.text import Argument, Name

_STAGE = "/.e2b-copy"
# Plain files, since not every image has useradd.
_ADD_USER = f"""
grep -q '^{USER}:' /etc/passwd && exit
id=1000
while cut -d: -f3 /etc/passwd /etc/group | grep -qx $id; do id=$((id + 1)); done
echo "{USER}:x:$id:$id::{HOME}:/bin/bash" >>/etc/passwd
grep -q '^{USER}:' /etc/group || echo "{USER}:x:$id:" >>/etc/group
mkdir -p /etc/sudoers.d && echo '{USER} ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/{USER}
mkdir -p {HOME} && chown $id:$id {HOME}
"""
_OWNER = 'owner=$1; [[ $owner = *:* ]] || owner=$owner:$(id -g "$owner" 2>/dev/null || echo "$owner")\n'
_MAKE_WORKDIR = _OWNER + '[ -d "$2" ] || { mkdir -p -- "$2" && chown -- "$owner" "$2"; }'
# OWNER SOURCE DESTINATION MODE, by the rules of a Dockerfile's COPY.
_PLACE = f"""set -e; shopt -s dotglob globstar nullglob; IFS=
{_OWNER}
if [ -e "{_STAGE}/$2" ] || [ -L "{_STAGE}/$2" ]; then found=("{_STAGE}/$2"); else found=({_STAGE}/$2); fi
[ ${{#found[@]}} -gt 0 ] || {{ echo "no file matches $2" >&2; exit 1; }}
chown -hR -- "$owner" {_STAGE}
[ -z "$4" ] || chmod -R -- "$4" {_STAGE}
for source in "${{found[@]}}"; do
    if [ -d "$source" ] && [ ! -L "$source" ]; then
        [ -d "$3" ] || {{ mkdir -p -- "$3"; chown -- "$owner" "$3"; }}
        for entry in "$source"/*; do cp -af -- "$entry" "$3/"; done
    elif [[ $3 = */ || ${{#found[@]}} -gt 1 || -d $3 ]]; then
        mkdir -p -- "$3"; cp -af -- "$source" "$3/"
    else
        mkdir -p -- "$(dirname -- "$3")"; cp -af -- "$source" "$3"
    fi
done
rm -rf {_STAGE}
"""
#: What makes an image look like one of E2B's.
DEFAULTS = [Step(run=_ADD_USER, user="root", workdir="/"), Step(user=USER, workdir=HOME)]


class Instruction(Struct, rename="camel"):
    type: Name
    args: list[Argument] = []
    files_hash: Name = ""
    force: bool | None = None


class Definition(Struct, rename="camel"):
    from_image: Name | None = None
    from_template: Name | None = None
    from_image_registry: Any = None
    force: bool | None = None
    steps: list[Instruction] = []
    start_cmd: Argument | None = None
    ready_cmd: Argument | None = None


def recipe_of(definition: Definition, base: Recipe, uploads: Mapping[str, str]) -> Recipe:
    """`uploads` maps each hash of files to the digest of its archive."""
    if definition.from_image_registry:
        raise unsupported(
            "a registry's password in a build", "put it in the file that images.auth_file names"
        )
    steps = base.steps
    user = next((s.user for s in reversed(steps) if s.user and not (s.run or s.copy)), base.user or "root")
    for instruction in definition.steps:
        steps += _steps_of(instruction, user, uploads)
        if instruction.type == "USER":
            user = instruction.args[0]
    if definition.force or any(instruction.force for instruction in definition.steps):
        steps.append(Step(run=f": {secrets.token_hex(8)}"))  # no cached build has this step
    return replace(base, setup=list(steps), warmup=_warmup(definition) or base.warmup)


def _bash(script: str, *arguments: str) -> list[str]:
    return ["/bin/bash", "-c", script, "bash", *arguments]


def _steps_of(instruction: Instruction, user: str, uploads: Mapping[str, str]) -> list[Step]:
    match instruction.type, instruction.args:
        case "RUN", [line, *rest] if len(rest) < 2:
            return [Step(run=["/bin/bash", "-c", line], user=rest[0] if rest else "")]
        case "ENV", words if words and len(words) % 2 == 0:
            return [Step(env=dict(zip(words[::2], words[1::2], strict=True)))]
        case "USER", [name]:
            return [Step(user=name)]
        case "WORKDIR", [path]:
            made = [] if user == "root" else [Step(run=_bash(_MAKE_WORKDIR, user, path), user="root")]
            return [*made, Step(workdir=path)]
        case "COPY", [source, destination, *rest] if len(rest) < 3:
            if instruction.files_hash not in uploads:
                raise InvalidRequest(f"the files of {source!r} were not uploaded", "build again")
            owner, mode = (*rest, "", "")[:2]
            return [
                Step(copy=uploads[instruction.files_hash], user="root", workdir=_STAGE),
                Step(run=_bash(_PLACE, owner or user, source, destination, mode), user="root"),
            ]
    raise unsupported(f"a build step {instruction.type} with {len(instruction.args)} arguments")


def _warmup(definition: Definition) -> list[str] | None:
    if not (definition.start_cmd or definition.ready_cmd):
        return None
    script = 'bash -c "$1" </dev/null >/dev/null 2>&1 & until bash -c "$2"; do sleep 0.2; done'
    return _bash(script, definition.start_cmd or ":", definition.ready_cmd or ":")
