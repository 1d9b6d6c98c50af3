"""Runs model-written Python under bubblewrap, with limits on time, memory, processes and output."""

import contextlib
import functools
import os
import selectors
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from typing import IO

from marsjax.data.text import well_formed
from marsjax.errors import MarsjaxError, Outage, first_line
from marsjax.tools.python.seccomp import single_process_filter

_MOST_OUTPUT_BYTES = 4000
_SCRATCH_BYTES = 64 * 2**20
_READY = b"\x06"
_SYSTEM_FILES = (
    "/usr/bin",
    "/usr/lib",
    "/usr/lib64",
    "/usr/local/lib",
    "/lib",
    "/lib64",
    "/etc/ld.so.cache",
)
_ENVIRONMENT = {"LANG": "C.UTF-8", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
_LAUNCHER = """
import resource, sys, traceback
memory, seconds, file_bytes = map(int, sys.argv[1:4])
sys.path += sys.argv[4:]
for name, most in dict(AS=memory, CPU=seconds, FSIZE=file_bytes, NOFILE=32, CORE=0).items():
    try:
        resource.setrlimit(getattr(resource, "RLIMIT_" + name), (most, most))
    except ValueError:  # it is lower already, or this is macOS, which has no memory limit
        pass
code = sys.stdin.read()
sys.stdout.write("\\x06")
try:
    exec(compile(code, "<code>", "exec"), {"__name__": "__main__"})
except Exception as error:
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == "<code>"]
    print(f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else ""))
"""


class PythonTool:
    def __init__(self, seconds: float, memory_bytes: int, sandboxed: bool = True) -> None:
        self._seconds, self._memory_bytes, self._sandboxed = seconds, memory_bytes, sandboxed
        self._places = threading.Semaphore(os.cpu_count() or 1)

    def check(self, advice: str = "") -> None:
        """Finds out whether the sandbox works here in the only sure way, by running it."""
        try:
            self("pass")
        except (Outage, MarsjaxError) as error:
            raise MarsjaxError(
                f"the python tool has no sandbox here ({error}). It needs Linux with bubblewrap "
                "(apt-get install bubblewrap) and user namespaces, which many containers forbid"
                + advice
            ) from error

    def __call__(self, code: str) -> str:
        """What the code printed, and a short note of any error. The clock starts with the code."""
        with self._places, contextlib.ExitStack() as stack:
            source, rules = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            _fill(source, well_formed(code).encode())
            python = os.path.realpath(sys.executable)
            packages = sorted({sysconfig.get_path(kind) for kind in ("purelib", "platlib")})
            limits = map(str, (self._memory_bytes, int(self._seconds) + 2, _SCRATCH_BYTES // 4))
            command = [python, "-I", "-S", "-u", "-X", "utf8", "-c", _LAUNCHER, *limits, *packages]
            if self._sandboxed:
                _fill(rules, single_process_filter())
                command = [*_bubblewrap(rules.fileno(), [python, *packages]), *command]
            try:
                process = subprocess.Popen(
                    # A scheduler signals every process, and that must not pass for a result.
                    ["/bin/sh", "-c", 'trap "" TERM; exec "$@"', "sh", *command],
                    stdin=source,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    pass_fds=[rules.fileno()],
                    cwd=stack.enter_context(
                        tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
                    ),
                    env=_ENVIRONMENT,
                    start_new_session=True,
                )
            except OSError as error:
                raise Outage(f"cannot start {command[0]}: {first_line(error)}") from error
            with process:
                try:
                    output, note = self._watch(process)
                finally:
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.killpg(process.pid, signal.SIGKILL)
        before, started, output = output.partition(_READY)
        if not started:  # the machine's fault, not the model's
            raise Outage(before.decode(errors="replace").strip()[:200] or "Python did not start")
        text = output[:_MOST_OUTPUT_BYTES].decode(errors="replace").strip()
        return "\n".join(filter(None, [text, note])) or "(no output; use print)"

    def _watch(self, process: subprocess.Popen[bytes]) -> tuple[bytes, str]:
        assert process.stdout
        output, deadline = b"", time.monotonic() + 60
        timed_out = f"Error: stopped after {self._seconds:g} seconds."
        with selectors.DefaultSelector() as selector:
            selector.register(process.stdout, selectors.EVENT_READ)
            while len(output) <= _MOST_OUTPUT_BYTES + 1:
                if time.monotonic() > deadline:
                    return output, timed_out
                # A child may hold the pipe open after the code itself has ended.
                ended = process.poll() is not None
                ready = selector.select(0 if ended else 0.05)
                chunk = os.read(process.stdout.fileno(), 2**16) if ready else b""
                if _READY in chunk and _READY not in output:
                    deadline = time.monotonic() + self._seconds
                output += chunk
                if ended and not chunk:
                    status = process.returncode
                    return output, f"Error: exit status {status}." if status else ""
                if ready and not chunk:
                    time.sleep(0.005)
        return output, "Error: stopped for printing too much."


def run_python(code: str, *, seconds: float = 10, memory_mb: int = 1024) -> str:
    """What `code` prints in the sandbox, up to 4,000 bytes, and a last line on any error.

    Raises `MarsjaxError` where there is no sandbox. It never runs code outside one.
    """
    return _checked_tool(seconds, memory_mb)(code)


@functools.cache
def _checked_tool(seconds: float, memory_mb: int) -> PythonTool:
    tool = PythonTool(seconds, memory_mb * 2**20)
    tool.check()
    return tool


def _fill(file: IO[bytes], content: bytes) -> None:
    file.write(content)
    file.seek(0)


def _bubblewrap(filter_descriptor: int, needed: list[str]) -> list[str]:
    """Only the system's libraries, this Python and its packages are there, and read-only."""
    if not (program := shutil.which("bwrap")):
        raise Outage("bwrap is not on PATH")
    libraries = os.path.join(sys.base_prefix, "lib")
    visible = dict.fromkeys([*_SYSTEM_FILES, libraries, os.path.realpath(libraries), *needed])
    return [
        program,
        *("--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"),
        *("--dev", "/dev", "--remount-ro", "/dev"),
        *("--size", str(_SCRATCH_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"),
        *(word for path in visible for word in ("--ro-bind-try", path, path)),
        *("--remount-ro", "/", "--seccomp", str(filter_descriptor)),
    ]
