"""The form that an environment's actions must have, and reading them from replies."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from marsjax.errors import MarsjaxError
from marsjax.systems.environment.wrappers import attribute_of


class ActionFormat(NamedTuple):
    """How a role must write its next action. By default that is free text."""

    schema: dict[str, Any] | None = None
    model: Any = None
    """The pydantic model class that the schema came from, if any."""

    def read(self, text: str) -> Any:
        """Returns the action that a reply's text stands for."""
        if self.model is not None:
            return self.model.model_validate_json(text)
        return text if self.schema is None else json.loads(text)


def action_format(environment: Any, role: str) -> ActionFormat:
    """Returns the format set by an environment's `action_schema`, or else its `action_space`."""
    declared = attribute_of(environment, "action_schema")
    if callable(declared) and not isinstance(declared, type):
        declared = declared(role)
    elif declared is None:
        declared = _schema_of_space(getattr(environment, "action_space", None))
    if declared is None:
        return ActionFormat()
    if isinstance(declared, Mapping):
        return ActionFormat(dict(declared))
    if hasattr(declared, "model_json_schema"):
        return ActionFormat(declared.model_json_schema(), declared)
    raise MarsjaxError(
        f"action_schema must give a JSON schema or a pydantic model class, not {declared!r:.100}"
    )


def _schema_of_space(space: Any) -> dict[str, Any] | None:
    """Returns the schema of Gymnasium's `Discrete`, or None for `Text` and for what is no space."""
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if "Space" not in kinds or _is_of_text(space):
        return None
    if "Discrete" not in kinds:
        raise MarsjaxError(
            f"the environment's action_space is {space!r:.100}, and only Text and Discrete are "
            "understood; give it an action_schema"
        )
    first = int(space.start)
    return {"type": "integer", "minimum": first, "maximum": first + int(space.n) - 1}


def _is_of_text(space: Any) -> bool:
    """Returns whether a space holds strings, as `Text` does."""
    return getattr(space.dtype, "kind", "") == "U"
