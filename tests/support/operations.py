"""Made-up operations, for the history and the diagnosis."""

import itertools

from sandboxd.model.diagnosis import Operation

_numbers = itertools.count()


def operation(parts, **fields):
    number = next(_numbers)
    defaults = {"kind": "command", "sandbox": f"sb-{number}", "template": "python", "start": 1000.0 + number}
    return Operation(**{**defaults, **fields}, duration=sum(parts.values()), parts=parts)
