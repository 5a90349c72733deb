"""Sizes, durations and CPU lists as people write them. The parsers raise ValueError with the fix."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40

_SIZE_UNITS = {"": 1, "k": KIB, "m": MIB, "g": GIB, "t": TIB}
_NUMBER = r"[0-9]*\.[0-9]+|[0-9]+"
# Only a unit allows a fraction.
_SIZE = re.compile(rf"({_NUMBER})\s*([kKmMgGtT])[iI]?[bB]?|([0-9]+)\s*[bB]?")
_SECONDS = {
    name: seconds
    for seconds, names in (
        (0.001, "ms msec"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hour hours"),
        (86400, "d day days"),
    )
    for name in names.split()
}
_DURATION_PART = rf"({_NUMBER})\s*({'|'.join(_SECONDS)})(?![a-z])\s*"
_CPU_RANGE = re.compile(r"([0-9]{1,4})(?:\s*-\s*([0-9]{1,4}))?")


def parse_size(value: object) -> int:
    """Bytes. As in systemd and Docker, `512M`, `512MB` and `512MiB` are all binary."""
    if type(value) is int and value >= 0:
        return value
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
        return int(Decimal(match[1] or match[3]) * _SIZE_UNITS[(match[2] or "").lower()])
    raise ValueError(f'{value!r} is not a size; write it like "512MiB" or "2G"')


def format_size(size: int) -> str:
    for unit, name in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size >= unit:
            return f"{Decimal(int(size)) / unit:.1f}".removesuffix(".0") + f" {name}"
    return f"{size} B"


def parse_duration(value: object) -> float:
    """Seconds, from a number or from text such as `30`, `250ms` or `1h30m`."""
    seconds = math.nan
    if isinstance(value, int | float) and not isinstance(value, bool):
        with suppress(OverflowError):
            seconds = float(value)
    elif isinstance(value, str):
        text = value.strip().lower()
        if re.fullmatch(_NUMBER, text):
            seconds = float(text)
        elif re.fullmatch(f"(?:{_DURATION_PART})+", text):
            seconds = sum(float(n) * _SECONDS[unit] for n, unit in re.findall(_DURATION_PART, text))
    if not 0 <= seconds < math.inf:
        raise ValueError(f'{value!r} is not a duration; write it like 30, "30s" or "5m"')
    return seconds


def format_duration(seconds: float) -> str:
    if seconds < 0.1:
        return f"{seconds * 1000:.1f} ms"
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    for unit, name in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= 2 * unit:
            return f"{seconds / unit:.0f} {name}"
    return f"{seconds:.1f}".removesuffix(".0") + " s"


def parse_cpu_list(text: str) -> frozenset[int]:
    """The kernel's list form: `0-3,8`."""
    cpus: set[int] = set()
    for part in filter(None, map(str.strip, text.split(","))):
        match = _CPU_RANGE.fullmatch(part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(f'{text!r} is not a CPU list; write it like "0-3,8"')
        cpus.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return frozenset(cpus)


def format_cpu_list(cpus: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for cpu in sorted(set(cpus)):
        if runs and runs[-1][1] == cpu - 1:
            runs[-1][1] = cpu
        else:
            runs.append([cpu, cpu])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
