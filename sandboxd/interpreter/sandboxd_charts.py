"""The data behind a matplotlib figure, in the form of e2b-code-interpreter's charts."""

import re
from typing import Any

Chart = dict[str, Any]


def describe_figure(figure: Any) -> Chart | None:
    charts = [_describe(axes) for axes in figure.axes]
    if len(charts) > 1:
        return {"type": "superchart", "title": figure.get_suptitle() or None, "elements": charts}
    return charts[0] if charts else None


def _describe(axes: Any) -> Chart:
    from matplotlib.collections import PathCollection
    from matplotlib.container import BarContainer
    from matplotlib.patches import Wedge

    chart: Chart = {"type": "unknown", "title": axes.get_title() or None, "elements": []}
    dots = [it for it in axes.collections if isinstance(it, PathCollection)]
    if wedges := [it for it in axes.patches if isinstance(it, Wedge)]:
        return chart | {"type": "pie", "elements": [_slice(wedge) for wedge in wedges]}
    if groups := [it for it in axes.containers if isinstance(it, BarContainer)]:
        bars = [bar for index, group in enumerate(groups) for bar in _bars(axes, group, index)]
        return (
            chart | _labels(axes, groups[0].orientation == "horizontal") | {"type": "bar", "elements": bars}
        )
    for lying in (False, True):
        if boxes := _boxes(axes, lying):
            return chart | _labels(axes, lying) | {"type": "box_and_whisker", "elements": boxes}
    if axes.lines:
        series = [_series(axes, it, it.get_xydata(), f"Line {n}") for n, it in enumerate(axes.lines)]
    elif dots:
        series = [_series(axes, it, it.get_offsets(), f"Group {n}") for n, it in enumerate(dots)]
    else:
        return chart
    scales = _scale("x", axes.xaxis) | _scale("y", axes.yaxis)
    return chart | _labels(axes) | scales | {"type": "line" if axes.lines else "scatter", "elements": series}


def _labels(axes: Any, lying: bool = False) -> Chart:
    """To the client, the categories are always on x. A unit stands in brackets."""
    labels: Chart = {}
    for name, text in zip("yx" if lying else "xy", (axes.get_xlabel(), axes.get_ylabel()), strict=True):
        unit = re.search(r"\(([^()]+)\)|\[([^][]+)]", text)
        labels |= {f"{name}_label": text or None, f"{name}_unit": unit and (unit[1] or unit[2])}
    return labels


def _name(artist: Any, otherwise: str) -> str:
    label = str(artist.get_label() or "_")
    return otherwise if label.startswith("_") else label


def _kind(axis: Any) -> str:
    converter = type(axis.get_converter()).__name__
    if "Date" in converter:
        return "datetime"
    return "categorical" if "Category" in converter else str(axis.get_scale())


def _values(axis: Any, numbers: Any) -> list[Any]:
    from matplotlib.dates import num2date

    if (kind := _kind(axis)) == "datetime":
        return [moment.replace(tzinfo=None).isoformat() for moment in num2date(numbers)]
    if kind == "categorical":
        return list(axis.get_major_formatter().format_ticks(numbers))
    return [float(number) for number in numbers]


def _scale(name: str, axis: Any) -> Chart:
    return {
        f"{name}_scale": _kind(axis),
        f"{name}_ticks": _values(axis, axis.get_ticklocs()),
        f"{name}_tick_labels": [label.get_text() for label in axis.get_ticklabels()],
    }


def _series(axes: Any, artist: Any, points: Any, otherwise: str) -> Chart:
    xs, ys = _values(axes.xaxis, points[:, 0]), _values(axes.yaxis, points[:, 1])
    return {"label": _name(artist, otherwise), "points": list(zip(xs, ys, strict=True))}


def _slice(wedge: Any) -> Chart:
    return {
        "label": wedge.get_label(),
        "angle": round(abs(wedge.theta2 - wedge.theta1), 4),
        "radius": wedge.r,
    }


def _categories(axis: Any) -> dict[float, str]:
    return {
        at: label.get_text() for at, label in zip(axis.get_ticklocs(), axis.get_ticklabels(), strict=False)
    }


def _bars(axes: Any, group: Any, index: int) -> list[Chart]:
    from matplotlib.ticker import FixedLocator

    lying = group.orientation == "horizontal"
    axis = axes.yaxis if lying else axes.xaxis
    named = _kind(axis) == "categorical" or isinstance(axis.get_major_locator(), FixedLocator)
    categories, bars = _categories(axis) if named else {}, []
    for bar, value in zip(group, group.datavalues, strict=True):
        middle = bar.get_center()[int(lying)]
        if categories:
            label = categories[min(categories, key=lambda at: abs(at - middle))]
        else:
            label = _values(axis, [middle])[0] if _kind(axis) == "datetime" else f"{middle:g}"
        bars.append({"label": label, "group": _name(group, f"Group {index}"), "value": value})
    return bars


def _boxes(axes: Any, lying: bool) -> list[Chart]:
    """matplotlib keeps only a box plot's lines: two whiskers, two caps, the median and the outliers."""
    boxes = []
    drawn = [
        (it.get_xydata()[:, int(lying)], it.get_xydata()[:, 1 - lying], it.get_linestyle())
        for it in axes.lines
    ]
    for at, label in _categories(axes.yaxis if lying else axes.xaxis).items():
        here = [line for line in drawn if len(line[0]) and abs(line[0].mean() - at) < 1e-9]
        strokes = [(across, along) for across, along, style in here if len(across) == 2 and style != "None"]
        whiskers = [along for across, along in strokes if across[0] == across[1]]
        levels = [along[0] for across, along in strokes if across[0] != across[1] and along[0] == along[1]]
        if len(whiskers) != 2 or not levels:
            continue
        (first_quartile, least), (third_quartile, most) = whiskers
        marks = [value for _, along, style in here if style == "None" for value in along]
        boxes.append(
            {
                "label": label,
                "min": least,
                "first_quartile": first_quartile,
                "median": levels[2 if len(levels) > 2 else 0],
                "third_quartile": third_quartile,
                "max": most,
                "outliers": [value for value in marks if not least <= value <= most],
            }
        )
    return boxes
