"""The errors that marsjax raises on purpose."""

from marsjax.keys import hide_in_message


class _WithoutKeys(Exception):
    """An error whose text shows no key, whatever it was made of."""

    def __str__(self) -> str:
        return hide_in_message(super().__str__())


class MarsjaxError(_WithoutKeys):
    """An error that the user can fix. Commands print it as one line, with no traceback."""


class Changed(MarsjaxError):
    """A saved task cannot be resumed, since it no longer does what its journal says."""


class NotLearning(MarsjaxError):
    """Training gets no gradient that it can use, so its weights may be ruined."""


class NoSignal(NotLearning):
    """Too many tasks in a row have given no group to train on."""

    finding = ""
    """The part of the message that says what was seen, without the advice."""
    is_mastered = False
    """Whether nearly all of those tasks' replies were right."""


class CutOff(MarsjaxError):
    """A question has no answer, because the last reply reached its role's `max_tokens`."""


class BadSchema(MarsjaxError):
    """A reply's schema, or that of the tool named `tool`, cannot be enforced while sampling.

    `tool` is "" where the fault is that of all the tools together.
    """

    def __init__(self, message: str, tool: str | None = None) -> None:
        super().__init__(message)
        self.tool = tool


class BucketError(MarsjaxError):
    """A bucket refuses a request, or has been failing for minutes. No file need be damaged."""


class Stopped(Exception):
    """A signal asked the run to stop, and it has saved."""

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(message)
        self.signal = signal


class Outage(_WithoutKeys):
    """A tool or grader could not answer. Training leaves the sample out.

    An evaluation tries again, and then counts the sample as unsolved.
    """


class PromptTooLong(Exception):
    """A prompt is over its role's `max_prompt_tokens`. Such a prompt is counted, and never cut."""


def require(condition: object, message: str) -> None:
    """Raises `MarsjaxError(message)` unless `condition` holds."""
    if not condition:
        raise MarsjaxError(message)


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether an error of JAX's, which may be of several types, is a lack of memory."""
    return isinstance(error, RuntimeError | ValueError) and "RESOURCE_EXHAUSTED" in str(error)


def first_line(error: BaseException) -> str:
    """Returns the first line of an error, or else its type's name, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return hide_in_message(lines[0]) if lines else type(error).__name__
