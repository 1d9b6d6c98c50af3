"""Templates with `{name}` fields, in which LaTeX and JSON need no escaping."""

import re
from collections.abc import Mapping

_NAME = r"[^\W\d][\w. -]*"
_BRACES = re.compile(
    rf"\{{\{{\{{(?P<braced>{_NAME})\}}\}}\}}"  # a value inside braces
    r"|\{\{(?P<escaped>[^{}]*)\}\}"
    rf"|\{{(?P<name>{_NAME})\}}"
)
_PYTHON_FIELD = re.compile(r"(?<!\{)\{[^\W\d][\w.]*(?:\[\w+\]|![rs]|:[<>^,.\d]+[dfs%]?)\}")
# Braces that follow one of these may hold a LaTeX argument, as in \boxed{answer} or x^{n}.
_BEFORE_AN_ARGUMENT = re.compile(r"(?:\\[a-zA-Z]+|[}^_])\Z")


def field_names(template: str) -> dict[str, bool]:
    """Returns each name in a template's braces, and whether it is surely a field and not LaTeX.

    Raises `ValueError` for Python's indexing and formats, which would stay as text.
    """
    if python_field := _PYTHON_FIELD.search(template):
        raise ValueError(f"{python_field[0]} has an index or a format; a field is only a name")
    names: dict[str, bool] = {}
    for match in _BRACES.finditer(template):
        if name := match["name"] or match["braced"]:
            may_be_latex = match["name"] and _BEFORE_AN_ARGUMENT.search(template, 0, match.start())
            names[name] = names.get(name) or not may_be_latex
    return names


def fill(template: str, values: Mapping[str, str]) -> str:
    """Returns the template with each `{name}` of `values` replaced, and `{{text}}` as `{text}`.

    Other braces stay as they are. A value is never searched for fields of its own.
    """

    def replacement(match: re.Match[str]) -> str:
        if match["name"]:
            return values.get(match["name"], match[0])
        inside = values[match["braced"]] if match["braced"] in values else match["escaped"]
        return match[0] if inside is None else "{" + inside + "}"

    return _BRACES.sub(replacement, template)
