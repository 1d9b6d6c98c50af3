"""Looks through Gymnasium's and TextArena's wrappers."""

from typing import Any


def attribute_of(environment: Any, name: str) -> Any:
    """Returns an attribute of an environment or of one that it wraps, or None.

    TextArena's wrappers pass attributes on by themselves, and Gymnasium's do not.
    """
    if not hasattr(environment, "get_wrapper_attr"):
        return getattr(environment, name, None)
    try:
        return environment.get_wrapper_attr(name)
    except AttributeError:
        return None


def unwrapped(environment: Any) -> Any:
    """Returns the environment inside all its wrappers."""
    # A class of the user's own may keep anything under the name env.
    while hasattr(type(environment), "is_wrapped_with") and hasattr(environment, "env"):
        environment = environment.env
    return getattr(environment, "unwrapped", environment)
