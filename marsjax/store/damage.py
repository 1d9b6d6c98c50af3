"""Tells a damaged checkpoint from a fault of the machine, which a later try may not meet."""

import contextlib
import errno
import re
from collections.abc import Iterator

import jax
from etils import epath

from marsjax.errors import MarsjaxError, first_line

_PASSING_FAULTS = "UNAVAILABLE|DEADLINE_EXC|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXH|ABORTED"
_ERRNOS_OF_BAD_FILES = None, errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EINVAL


class Damaged(MarsjaxError):
    """A checkpoint that does not read back as it was written."""


@contextlib.contextmanager
def reading(path: epath.Path) -> Iterator[None]:
    """Turns an error in reading `path` into `Damaged`, unless it is the machine's fault."""
    try:
        yield
    except Exception as error:  # Orbax wraps TensorStore's errors in bare Exceptions
        if _is_the_machines_fault(error):
            raise MarsjaxError(f"cannot restore {path}: {first_line(error)}") from error
        raise Damaged(f"{path} is damaged ({first_line(error):.200})") from error


def _is_the_machines_fault(error: BaseException | None) -> bool:
    if error is None:
        return False
    return (
        isinstance(error, MemoryError | ConnectionError | TimeoutError | jax.errors.JaxRuntimeError)
        or (isinstance(error, OSError) and error.errno not in _ERRNOS_OF_BAD_FILES)
        or type(error).__module__.startswith(("gcsfs", "aiohttp", "google.a"))
        or bool(re.search(_PASSING_FAULTS, str(error)))
        or _is_the_machines_fault(error.__cause__)
    )
