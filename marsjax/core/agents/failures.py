"""Shows the failures of users' agents, graders and tools, and stops a run in which one never works.

Such code fails when the model's output is malformed, and it also fails when it has a bug. A single
failure can seldom tell the two apart, but only a bug makes every run fail.
"""

import bisect
import contextlib
import dataclasses
import traceback
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from marsjax.errors import MarsjaxError, first_line
from marsjax.files import console
from marsjax.keys import hide_in_message

FAILURES_BEFORE_A_STOP = 256
"""A model that succeeds once in 50 tries gets past this many in over 99% of runs."""

_LONGEST_LINE = 300


class Tried(NamedTuple):
    """What `ctx.try_call` returns: a function's result, or else how it failed."""

    value: Any = None
    failure: str = ""
    """Such as "raised ValueError: no such unit", or "" if it did not fail."""


class ErrorReport(Exception):
    """What is shown and judged of an error. Unlike the error, it can go to another process."""

    def __init__(self, problem: str, place: str = "", trace: str = "", kind: str = "") -> None:
        """`problem` is such as "raised KeyError: 'x'", and `place` is the user's line."""
        super().__init__(problem)
        self.place = place
        self.kind = kind or problem
        """The same for all errors that are one failure with other details."""
        self.is_a_bug = False
        self.trace = hide_in_message(trace)
        if trace:
            self.add_note(self.trace)  # for when Python prints this as another error's cause

    def __setstate__(self, state: dict[str, Any] | None) -> None:
        """Hides keys again, since the process that made the report may not have known them all."""
        super().__setstate__(state)
        self.trace = hide_in_message(self.trace)
        self.__notes__ = [self.trace] if self.trace else []

    def __str__(self) -> str:
        # It is cut only now, since the process that made it may not have known every key.
        return _printable(hide_in_message(super().__str__()))

    @classmethod
    def of(cls, error: BaseException) -> "ErrorReport":
        """Returns the report of an error that has been raised, or a report as it is."""
        if isinstance(error, ErrorReport):
            return error
        name, place = type(error).__name__, _place_of(error)
        message = first_line(error)
        problem = f"raised {name}" if message == name else f"raised {name}: {message}"
        report = cls(problem, place, _trace_of(error), name + place)
        report.is_a_bug = _is_a_bug(error)
        return report


class Attempt:
    """One run of a user's code. One that neither succeeds nor fails does not count."""

    def __init__(self) -> None:
        self.has_succeeded = False
        self.problem = ""
        self.may_be_the_models = True
        self.error: BaseException | None = None
        self.report: ErrorReport | None = None

    def succeed(self) -> None:
        """Notes that the code worked, after which no failure of it stops the run."""
        self.has_succeeded = True

    def fail(self, problem: str, may_be_the_models: bool = True) -> None:
        """Notes what the code did instead, such as "returned None"."""
        self.problem, self.may_be_the_models = problem, may_be_the_models

    def describe(self, error: BaseException) -> str:
        """Returns an error as a `problem`, and keeps it so that its traceback can be shown."""
        self.error = error
        self.report = ErrorReport.of(error)
        return str(self.report)


@dataclasses.dataclass
class _History:
    """The attempts of one piece of code, numbered as they began, until one has succeeded."""

    advice: str
    begun: int = 0
    running: set[int] = dataclasses.field(default_factory=set)
    failed: list[int] = dataclasses.field(default_factory=list)
    last_failure: Attempt | None = None
    has_succeeded: bool = False

    @property
    def first_failures(self) -> int:
        """How many failed attempts began before all that are still running.

        Failures tend to end sooner, so the first attempts to end would be no fair sample.
        """
        return bisect.bisect(self.failed, min(self.running, default=self.begun))


class FailureWatch:
    """The attempts of one training run or evaluation. Only the tasks' thread may use it."""

    def __init__(self) -> None:
        self._histories: dict[tuple[str, str], _History] = {}
        self._shown: set[tuple[str, str]] = set()

    @contextlib.contextmanager
    def attempt(self, subject: str, advice: str, limit: int) -> Iterator[Attempt]:
        """Yields an attempt, and raises `MarsjaxError` after it if the first `limit` all failed.

        Attempts are counted together if they have the same `subject` and `advice`. An error that
        only a bug can cause stops the run at once.
        """
        history = self._histories.setdefault((subject, advice), _History(advice))
        attempt, number = Attempt(), history.begun
        history.begun += 1
        history.running.add(number)
        try:
            yield attempt
        finally:
            history.running.remove(number)
        history.has_succeeded |= attempt.has_succeeded
        if attempt.problem:
            self._show_once(subject, attempt)
        if attempt.report and attempt.report.is_a_bug:
            raise MarsjaxError(
                f"{subject} {attempt.problem}{attempt.report.place}, which is a bug in it"
            ) from attempt.error
        if history.has_succeeded:
            return
        if attempt.problem:
            bisect.insort(history.failed, number)
            history.last_failure = attempt
        if history.first_failures >= limit:
            _stop(subject, history)

    def require_successes(self, excuse_the_model: bool = False) -> None:
        """Raises `MarsjaxError` if some code has only ever failed, however few its attempts.

        With `excuse_the_model`, failures that a weak model may have caused are let pass.
        """
        for (subject, _), history in self._histories.items():
            last = None if history.has_succeeded else history.last_failure
            if last and not (excuse_the_model and last.may_be_the_models):
                _stop(subject, history)

    def _show_once(self, subject: str, attempt: Attempt) -> None:
        """Warns of the first failure of each kind, with its traceback."""
        report = attempt.report
        kind = report.kind if report else attempt.problem
        if (subject, kind) in self._shown:
            return
        self._shown.add((subject, kind))
        lines = [f"{subject} {attempt.problem}. This kind of failure is shown only once"]
        if report:
            lines += map(_printable, hide_in_message(report.trace).splitlines())
        console.warn("\n".join(lines))


def _stop(subject: str, history: _History) -> None:
    last = history.last_failure
    assert last
    place = last.report.place if last.report else ""
    raise MarsjaxError(
        f"{subject} failed in every one of {len(history.failed):,} tries. In the last, it "
        f"{last.problem}{place}. {history.advice}"
    ) from last.error


def _is_a_bug(error: BaseException) -> bool:
    """Returns whether the user's own file names a variable or a module that does not exist.

    Python sets `name` on those errors. The model's code may raise them too, but from another file.
    """
    is_missing_a_name = type(error) in (NameError, ModuleNotFoundError, ImportError)
    files = {file for file, _ in _users_lines(error)}
    is_in_one_file = len(files) == 1 and "<string>" not in files  # as `exec` names any code
    return is_missing_a_name and bool(getattr(error, "name", None)) and is_in_one_file


def _place_of(error: BaseException) -> str:
    """Returns the line of the user's own function from which an error came, in brackets."""
    return next((f" (at {file}:{line})" for file, line in _users_lines(error)), "")


def _users_lines(error: BaseException) -> Iterator[tuple[str, int]]:
    """Yields the file and line of each frame of an error's traceback that is not marsjax's."""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if not _is_marsjaxs(frame):
            yield frame.f_code.co_filename, line


def _trace_of(error: BaseException) -> str:
    """Returns an error's traceback from the user's first frame on, or all of it if it has none."""
    start = error.__traceback__
    while start and _is_marsjaxs(start.tb_frame):
        start = start.tb_next
    return "".join(traceback.format_exception(type(error), error, start or error.__traceback__))


def _is_marsjaxs(frame: types.FrameType) -> bool:
    return str(frame.f_globals.get("__name__", "")).startswith("marsjax.")


def _printable(line: str) -> str:
    """Returns the start of a line with no control characters, since it may quote the model."""
    return "".join(each if each.isprintable() else " " for each in line[:_LONGEST_LINE])
