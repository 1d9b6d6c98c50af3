"""Which functions keep no state, so that a resumed task may take their results from its journal."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_MARK = "_marsjax_stateless"


def stateless(function: Function) -> Function:
    """Returns the function, marked as changing nothing that its task depends on later.

    A resumed task gets such a function's stored results from `ctx.call`, and does not call it
    again. It suits a web search or a model behind an API, and can be used as a decorator.
    """
    marked: Any = function
    if not inspect.isfunction(function):  # a method takes no attribute, and an object may not
        marked = functools.partial(function)
        marked.__qualname__ = getattr(marked.func, "__qualname__", type(marked.func).__qualname__)
    # The mark names its owner, since `functools.wraps` copies it to a wrapper that may keep state.
    setattr(marked, _MARK, marked)
    return cast(Function, marked)


def is_stateless(function: Callable[..., Any]) -> bool:
    """Returns whether a function is built in or is marked.

    Any other, even a top-level grader, may change an environment through a global or an argument.
    So may a method of a built-in object that runs such code, which says so by `keeps_state`.
    """
    if inspect.ismethod(function) and is_built_in(function):
        return not getattr(function.__self__, "keeps_state", False)
    is_marked = any(getattr(layer, _MARK, None) is layer for layer in _layers(function))
    return is_marked or is_built_in(function)


def is_built_in(function: Callable[..., Any]) -> bool:
    """Returns whether calling a function runs only marsjax's own code."""
    *_, innermost = _layers(function)
    return _is_ours(innermost)


def _layers(function: Any) -> Iterator[Any]:
    """Yields a function and what it wraps, through partials, methods and marsjax's own wrappers."""
    yield function
    if inspect.ismethod(function):
        yield from _layers(function.__func__)
    elif hasattr(function, "func") and (
        isinstance(function, functools.partial) or _is_ours(function)
    ):
        yield from _layers(function.func)


def _is_ours(function: Any) -> bool:
    # A function's own `__module__` may have been copied from one that it wraps.
    is_plain = inspect.isfunction(function)
    module = function.__globals__.get("__name__", "") if is_plain else type(function).__module__
    return str(module).startswith("marsjax.")
