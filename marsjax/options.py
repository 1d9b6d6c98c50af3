"""Fields of configuration dataclasses that carry their own help text and bounds."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from marsjax.errors import MarsjaxError


class OptionError(MarsjaxError):
    """A value outside its field's bounds. The flag parser renames it after its flag."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name} {problem}")
        self.name = name
        self.problem = problem


def option(
    default: Any,
    help: str,
    *,
    minimum: float | None = None,
    above: float | None = None,
    maximum: float | None = None,
    choices: Sequence[str] | None = None,
) -> Any:
    """A dataclass field that becomes a flag with this help text and these bounds."""
    bounds = {"minimum": minimum, "above": above, "maximum": maximum, "choices": choices}
    return dataclasses.field(default=default, metadata={"help": help, **bounds})


class Options:
    """Base of the frozen dataclasses whose `option` bounds are checked on construction."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            for item in value if isinstance(value, tuple) else (value,):
                if expected := _unmet_bound(item, field):
                    raise OptionError(field.name, f"must be {expected}, not {item!r}")


def _unmet_bound(value: Any, field: dataclasses.Field[Any]) -> str | None:
    bound = field.metadata.get
    if value is None:
        return None
    if isinstance(value, float) and not math.isfinite(value):
        return "a finite number"
    if (minimum := bound("minimum")) is not None and value < minimum:
        return f"at least {minimum}"
    if (above := bound("above")) is not None and value <= above:
        return f"above {above}"
    if (maximum := bound("maximum")) is not None and value > maximum:
        return f"at most {maximum}"
    if (choices := bound("choices")) is not None and value not in choices:
        return f"one of {', '.join(choices)}"
    return None
