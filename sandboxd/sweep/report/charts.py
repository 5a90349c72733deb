"""Charts as inline SVG. Every text is escaped here."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape

# Okabe and Ito's colours, which readers with colour blindness can tell apart, and a few more.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b4fa3", "#8c6d31")
_WIDTH, _HEIGHT = 540, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 66, _WIDTH - 16, 24, _HEIGHT - 44
_INSET, _LABEL_ROOM = 18, 30
Scale = Callable[[float], float]
Label = Callable[[float], str]


@dataclass(frozen=True)
class Line:
    """`points` and the `band` around them are keyed by density."""

    name: str
    colour: str
    points: Mapping[int, float]
    band: Mapping[int, tuple[float, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Marker:
    """`kind` is its class in the style sheet."""

    name: str
    kind: str
    value: float


def line_chart(
    title: str,
    lines: Sequence[Line],
    label: Label,
    densities: Sequence[Marker] = (),
    level: Marker | None = None,
) -> str:
    """Density on a log scale, and values too where they span a wide range."""
    measured = sorted({density for line in lines for density in line.points})
    values = [value for line in lines for value in line.points.values()]
    values += [end for line in lines for ends in line.band.values() for end in ends]
    y, ticks = _value_axis([*values, level.value] if level else values)
    x = _scale(math.log, measured[0], measured[-1], _LEFT + _INSET, _RIGHT - _INSET)
    parts = [*_grid(y, ticks, label), *_density_labels({density: x(density) for density in measured})]
    if level:
        parts.append(_rule(level.kind, _LEFT, y(level.value), _RIGHT, y(level.value)))
        parts.append(_text(_LEFT + 4, y(level.value) - 5, level.name, "start", level.kind))
    for marker in densities:
        at = x(marker.value)
        # The cliff's name has a row of its own, since the recommendation may lie on either side of it.
        row = _TOP + 13 if marker.kind == "cliff" else _TOP - 9
        beside, anchor = (at + 4, "start") if at < _LEFT + 100 else (at - 4, "end")
        parts += [
            _rule(marker.kind, at, _TOP - 4, at, _BOTTOM),
            _text(beside, row, marker.name, anchor, marker.kind),
        ]
    for line in lines:
        edge = [(d, ends[0]) for d, ends in line.band.items()] + [
            (d, ends[1]) for d, ends in reversed(list(line.band.items()))
        ]
        parts.append(f'<polygon points="{_points(edge, x, y)}" fill="{line.colour}" opacity=".15"/>')
        parts.append(f'<polyline points="{_points(line.points.items(), x, y)}" stroke="{line.colour}"/>')
        parts += [
            _dot(x(density), y(value), line.colour, f"{line.name} at density {density}: {label(value)}")
            for density, value in line.points.items()
        ]
    return _figure(title, parts, {line.name: line.colour for line in lines})


@dataclass(frozen=True)
class Point:
    """`note` stands beside it, and `tip` is its tooltip."""

    x: float
    y: float
    note: str
    tip: str
    ringed: bool = False


def trade_off_chart(
    title: str, paths: Mapping[str, Sequence[Point]], x_name: str, x_label: Label, y_label: Label
) -> str:
    points = [point for path in paths.values() for point in path]
    y, ticks = _log_axis([point.y for point in points], _BOTTOM, _TOP)
    x, across = _log_axis([point.x for point in points], _LEFT, _RIGHT - _INSET)
    parts = [*_grid(y, ticks, y_label), *_bottom_labels({x_label(tick): x(tick) for tick in across}, x_name)]
    colours = {name: PALETTE[i % len(PALETTE)] for i, name in enumerate(paths)}
    for name, path in paths.items():
        parts.append(
            f'<polyline points="{_points([(p.x, p.y) for p in path], x, y)}" stroke="{colours[name]}"/>'
        )
        parts += [_dot(x(p.x), y(p.y), colours[name], f"{name}, {p.tip}") for p in path]
    noted: list[tuple[float, float]] = []
    for point in sorted(points, key=lambda point: (not point.ringed, point.y)):
        left, top = x(point.x), y(point.y)
        if point.ringed:
            parts.append(f'<circle class="choice" cx="{left:.1f}" cy="{top:.1f}" r="8"/>')
        if all(abs(left - a) > _LABEL_ROOM or abs(top - b) > 13 for a, b in noted):
            noted.append((left, top))
            parts.append(
                _text(
                    left,
                    top + (21 if point.ringed else 15),
                    point.note,
                    "middle",
                    "choice" if point.ringed else "note",
                )
            )
    return _figure(title, parts, colours)


def stacked_bars(
    title: str, bars: Mapping[int, Mapping[str, float]], colours: Mapping[str, str], label: Label
) -> str:
    y, ticks = _linear_axis(max(sum(bar.values()) for bar in bars.values()))
    room = (_RIGHT - _LEFT) / len(bars)
    centres = {density: _LEFT + room * (i + 0.5) for i, density in enumerate(bars)}
    parts, width = [*_grid(y, ticks, label), *_density_labels(centres)], min(64, room * 0.7)
    for density, bar in bars.items():
        below, left = 0.0, centres[density] - width / 2
        for name, value in bar.items():
            parts.append(
                f'<rect x="{left:.1f}" y="{y(below + value):.1f}" width="{width:.1f}" '
                f'height="{y(below) - y(below + value):.1f}" fill="{colours[name]}">'
                f"<title>{escape(name)} at density {density}: {escape(label(value))}</title></rect>"
            )
            below += value
    shown = {name: colour for name, colour in colours.items() if any(name in bar for bar in bars.values())}
    return _figure(title, parts, shown)


def _scale(shape: Scale, least: float, most: float, start: float, end: float) -> Scale:
    span = shape(most) - shape(least)
    return lambda value: start + (end - start) * ((shape(value) - shape(least)) / span if span else 0.5)


def _linear_axis(most: float) -> tuple[Scale, list[float]]:
    most = most or 1.0
    unit = 10.0 ** math.floor(math.log10(most / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor * 5 >= most)
    ticks = [step * i for i in range(math.ceil(most / step) + 1)]
    return _scale(float, 0, ticks[-1], _BOTTOM, _TOP), ticks


def _value_axis(values: Sequence[float]) -> tuple[Scale, list[float]]:
    least, most = min(values), max(values)
    if least <= 0 or most < 8 * least:
        return _linear_axis(most)
    return _log_axis(values, _BOTTOM, _TOP)


def _log_axis(values: Sequence[float], start: float, end: float) -> tuple[Scale, list[float]]:
    least, most = min(values), max(values)
    factors = (1, 1.5, 2, 3, 5, 7) if most < 8 * least else (1, 2, 5) if most < 500 * least else (1,)
    powers = range(math.floor(math.log10(least)) - 1, math.ceil(math.log10(most)) + 2)
    steps = [factor * 10.0**power for power in powers for factor in factors]
    low, high = max(s for s in steps if s <= least * 0.85), min(s for s in steps if s >= most)
    return _scale(math.log, low, high, start, end), [step for step in steps if low <= step <= high]


def _grid(y: Scale, ticks: Iterable[float], label: Label) -> Iterable[str]:
    for tick in ticks:
        yield _rule("grid", _LEFT, y(tick), _RIGHT, y(tick))
        yield _text(_LEFT - 6, y(tick) + 4, label(tick), "end")


def _density_labels(places: Mapping[int, float]) -> Iterable[str]:
    return _bottom_labels({str(density): at for density, at in places.items()}, "density (sandboxes at once)")


def _bottom_labels(places: Mapping[str, float], name: str) -> Iterable[str]:
    last = -math.inf
    for text, at in places.items():
        if at - last >= max(_LABEL_ROOM, 7 * len(text)):
            last = at
            yield _text(at, _BOTTOM + 17, text, "middle")
    yield _text((_LEFT + _RIGHT) / 2, _HEIGHT - 6, name, "middle")


def _dot(x: float, y: float, colour: str, tip: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{colour}"><title>{escape(tip)}</title></circle>'


def _points(points: Iterable[tuple[float, float]], x: Scale, y: Scale) -> str:
    return " ".join(f"{x(across):.1f},{y(up):.1f}" for across, up in points)


def _rule(kind: str, x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line class="{kind}" x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"/>'


def _text(x: float, y: float, text: str, anchor: str, kind: str = "tick") -> str:
    return f'<text class="{kind}" x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _figure(title: str, parts: Iterable[str], legend: Mapping[str, str]) -> str:
    keys = "".join(
        f'<li><i style="background:{colour}"></i>{escape(name)}</li>' for name, colour in legend.items()
    )
    return (
        f"<figure><figcaption>{escape(title)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
        f'{"".join(parts)}</svg><ul class="legend">{keys}</ul></figure>'
    )
