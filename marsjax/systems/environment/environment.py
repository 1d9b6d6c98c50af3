"""One episode's instance of a user's environment: its thread, its random state, and its end."""

import functools
import random
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from marsjax.errors import first_line, require
from marsjax.files import console
from marsjax.systems.environment.actions import ActionFormat, action_format
from marsjax.systems.environment.interfaces import (
    Gymnasium,
    Outcome,
    TextArena,
    interface_of,
    require_methods,
)
from marsjax.systems.environment.thread import EnvironmentThread
from marsjax.systems.environment.wrappers import unwrapped

_ids_in_use: set[int] = set()
"""The `id` of the unwrapped environment of every open episode."""
_ids_lock = threading.Lock()


class Environment:
    """Makes an environment, and runs all its methods on one thread, as a database may require.

    `reset` and `step` block, and are for `ctx.call`.
    """

    keeps_state = True  # so that a resumed task makes these calls again

    def __init__(
        self,
        make: Callable[[], Any],
        roles: Sequence[str],
        shared_thread: EnvironmentThread | None,
    ) -> None:
        """On a `shared_thread` only one environment runs at a time, so it can have the global
        random generators to itself. Without one, it gets a thread of its own.
        """
        self._make = make
        self._roles = roles
        self._is_thread_shared = shared_thread is not None
        self._thread = shared_thread or EnvironmentThread()
        self._random_state: Any = None
        self._name = getattr(without_arguments(make), "__name__", "environment")
        self._seed: int | None = None
        self._instance: Any = None
        self._unwrapped: Any = None
        self._interface: Gymnasium | TextArena | None = None
        self._formats: dict[str, ActionFormat] = {}
        self._is_closed = False

    def reset(self, seed: int) -> Outcome:
        """Makes the environment, and starts its episode."""
        self._seed = seed
        self._random_state = random.Random(seed).getstate(), np.random.MT19937(seed)
        return self._run("reset", functools.partial(self._reset, seed))

    def step(self, replies: Mapping[str, str]) -> Outcome:
        """Takes the text of each acting role's reply as its action."""
        return self._run("step", functools.partial(self._step, replies))

    def named(self, method: Callable[..., Outcome]) -> Callable[..., Outcome]:
        """Returns `reset` or `step` under the name of the user's class, for warnings to show."""

        def call(_: Environment, argument: Any) -> Outcome:
            return method(argument)

        call.__qualname__ = f"{self._name}.{method.__name__}"
        return types.MethodType(call, self)  # `keeps_state` holds only for methods

    def close(self) -> None:
        """Has the environment closed after any call that is under way. It does not wait."""
        self._is_closed = True
        self._thread.submit(self._call_name("close"), self._close)
        if not self._is_thread_shared:
            self._thread.stop()

    def _call_name(self, method: str) -> str:
        return f"{self._name}.{method} in an episode with the seed {self._seed}"

    def _run(self, name: str, method: Callable[[], Outcome]) -> Outcome:
        def unless_closed() -> Any:
            if self._is_closed:
                raise RuntimeError("the episode has been cancelled")
            return self._with_own_random_state(method)

        return cast(Outcome, self._thread.run(self._call_name(name), unless_closed))

    def _with_own_random_state(self, method: Callable[[], Any]) -> Any:
        if not self._is_thread_shared:
            return method()
        outer_state = _global_random_state()
        _set_global_random_state(self._random_state)
        try:
            return method()
        finally:
            self._random_state = _global_random_state()
            _set_global_random_state(outer_state)

    def _reset(self, seed: int) -> Outcome:
        self._instance = self._make()
        require_methods(self._instance)
        self._claim(unwrapped(self._instance))
        self._interface = interface_of(self._instance, self._roles)
        return self._with_schemas(self._interface.reset(seed))

    def _claim(self, instance: Any) -> None:
        self._name = type(instance).__name__
        with _ids_lock:
            require(
                id(instance) not in _ids_in_use,
                f"--environment gave the same {self._name} to two episodes that are open at once; "
                "it must make a new one each time that it is called",
            )
            _ids_in_use.add(id(instance))
        self._unwrapped = instance  # which also keeps its id from being used again

    def _step(self, replies: Mapping[str, str]) -> Outcome:
        assert self._interface
        actions = {role: self._formats[role].read(text) for role, text in replies.items()}
        return self._with_schemas(self._interface.step(actions))

    def _with_schemas(self, outcome: Outcome) -> Outcome:
        acting = outcome["observations"]
        self._formats = {role: action_format(self._instance, role) for role in acting}
        outcome["schemas"] = {role: each.schema for role, each in self._formats.items()}
        return outcome

    def _close(self) -> None:
        # This comes first, since a pool may lend the instance again as soon as it is closed.
        with _ids_lock:
            _ids_in_use.discard(id(self._unwrapped))
        try:
            if self._interface:
                self._interface.close()
        except Exception as error:  # the episode's rewards stand all the same
            console.warn(
                f"the environment's close raised {type(error).__name__}: {first_line(error)}"
            )
        self._instance = self._unwrapped = self._interface = None


def without_arguments(make: Any) -> Any:
    """Returns the class or function inside any `functools.partial`."""
    while isinstance(make, functools.partial):
        make = make.func
    return make


def _global_random_state() -> tuple[Any, Any]:
    # Copying NumPy's state is slow, so its generator is swapped. Its stubs omit both functions.
    return random.getstate(), np.random.get_bit_generator()  # type: ignore[attr-defined]


def _set_global_random_state(state: tuple[Any, Any]) -> None:
    random.setstate(state[0])
    np.random.set_bit_generator(state[1])  # type: ignore[attr-defined]
