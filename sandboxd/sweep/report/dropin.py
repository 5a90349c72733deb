"""Turn a recommendation into a config drop-in, or into values for the Helm chart."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from sandboxd.config.files import config_files, load_config
from sandboxd.config.overrides import with_overrides
from sandboxd.errors import ConfigError, InvalidRequest, SandboxdError
from sandboxd.model.status import Setting
from sandboxd.model.text import printable, suggest
from sandboxd.sweep import run_folder
from sandboxd.sweep.analysis.findings import Findings
from sandboxd.sweep.report import wording

NAME = "50-labsweep.toml"


def recommended_settings(findings: Findings, name: str | None) -> dict[str, Setting]:
    if name is not None and name not in findings.configs:
        raise InvalidRequest(f"{findings.source} has no config {name!r}", suggest(name, findings.configs))
    config = findings.configs[name or findings.recommended_config or next(iter(findings.configs))]
    if config.recommended_density is None:
        raise InvalidRequest(f"no density can be recommended: {config.reason}", "see `labsweep analyze`")
    return {"density": config.recommended_density, **config.settings}


def _origin(findings: Findings) -> list[str]:
    origin = [f"Written by `labsweep apply`, from {findings.source}.", f"Objective: {findings.training.aim}"]
    origin += [f"{name}: {text}" for name, text in wording.setting(findings)]
    return [f"# {printable(line)}" for line in origin]


def _parts(key: str) -> list[str]:
    if key.startswith("templates."):  # a template's name may hold dots
        template, _, field = key.removeprefix("templates.").rpartition(".")
        return ["templates", json.dumps(template), field]
    return key.split(".")


def drop_in(findings: Findings, settings: Mapping[str, Setting]) -> str:
    lines = [f"{'.'.join(_parts(key))} = {json.dumps(value)}" for key, value in settings.items()]
    return "\n".join([*_origin(findings), *lines]) + "\n"


def helm_values(findings: Findings, settings: Mapping[str, Setting]) -> str:
    lines, opened = _origin(findings), set()
    for key in sorted(settings, key=_parts):
        *tables, name = ["config", *_parts(key)]
        for depth, table in enumerate(tables):
            if (path := tuple(tables[: depth + 1])) not in opened:
                opened.add(path)
                lines.append(f"{'  ' * depth}{table}:")
        lines.append(f"{'  ' * len(tables)}{name}: {json.dumps(settings[key])}")
    return "\n".join(lines) + "\n"


@contextmanager
def installed(config: Path, text: str, settings: Mapping[str, Setting]) -> Iterator[Path]:
    """Writes the drop-in beside `config`, unless it is invalid there or another would undo it.

    If the block raises, what was there before is put back: a drop-in that the daemon refuses on a reload
    would also keep it from starting.
    """
    load_config(config)
    path = config.parent / "conf.d" / NAME
    with tempfile.TemporaryDirectory() as scratch:
        trial = Path(scratch, config.name)
        (trial.parent / "conf.d").mkdir()
        for file in config_files(config):
            shutil.copyfile(file, trial.parent / file.relative_to(config.parent))
        (trial.parent / "conf.d" / NAME).write_text(text, "utf-8")
        try:
            result = load_config(trial)
        except ConfigError as error:
            raise ConfigError(error.message.replace(scratch, str(config.parent)), error.hint) from None
    if undone := [key for key in settings if with_overrides(result, {key: settings[key]}) != result]:
        raise ConfigError(
            f"a drop-in after {NAME} in {path.parent} also sets {', '.join(undone)}", "remove that there"
        )
    path.parent.mkdir(exist_ok=True)
    before = path.read_bytes() if path.exists() else None
    run_folder.write_whole(path, text.encode())
    try:
        yield path
    except SandboxdError as error:
        if before is None:
            path.unlink()
        else:
            run_folder.write_whole(path, before)
        raise error.about("nothing was applied") from None
