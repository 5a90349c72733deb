"""An IPython extension for each Python kernel: tables, charts and JSON as results."""

import io
import json
import os
import random
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from IPython.core.formatters import BaseFormatter
from sandboxd_charts import describe_figure


def _plain(value: Any) -> Any:
    return json.loads(json.dumps(value, default=_plain_part), parse_constant=lambda _: None)


def _plain_part(value: Any) -> Any:
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError("it has no form in JSON")


def _add_form(shell: Any, mime: str, describe: Callable[[Any], Any]) -> None:
    """Not with `for_type`, since matplotlib's backend clears what is registered for a figure."""

    class Formatter(BaseFormatter):
        def __call__(self, value: Any) -> Any:
            with suppress(Exception):  # an extra form that cannot be made must not fail the cell
                return _plain(describe(value))
            return None

    shell.display_formatter.formatters[mime] = Formatter(parent=shell.display_formatter)


def _is_a(value: Any, module: str, name: str) -> bool:
    """Without importing the module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _table(value: Any) -> Any:
    return value.to_dict("list") if _is_a(value, "pandas", "DataFrame") else None


def _chart(value: Any) -> Any:
    return describe_figure(value) if _is_a(value, "matplotlib.figure", "Figure") else None


def _json(value: Any) -> Any:
    if isinstance(value, dict | list):
        return value
    return value.data if _is_a(value, "IPython.display", "JSON") else value._repr_json_()


def load_ipython_extension(shell: Any) -> None:
    _add_form(shell, "sandboxd/data", _table)
    _add_form(shell, "sandboxd/chart", _chart)
    _add_form(shell, "application/json", _json)


def warm_up() -> None:
    """What most cells import is then in the template's snapshot."""
    import pandas  # noqa: F401
    from matplotlib import pyplot

    figure = pyplot.figure()
    figure.gca().set_title("a")
    figure.savefig(io.BytesIO())
    pyplot.close(figure)


def reseed() -> None:
    """Every sandbox of a snapshot would draw the same numbers."""
    random.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def set_variables(values: dict[str, str], ending: list[str]) -> None:
    for name in ending:
        os.environ.pop(name, None)
    os.environ.update(values)
