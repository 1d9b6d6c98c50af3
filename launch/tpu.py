"""Trains on a Cloud TPU slice through gcloud, and goes on after a preemption.

    python launch/tpu.py --name=mars --zone=us-east5-b --type=v6e-32 --spot -- \\
        --flagfile=mars_8b --train_data=gs://bucket/tasks.jsonl --run_dir=gs://bucket/run

Run it from the checkout. It needs gcloud and git, and marsjax's own packages to check the flags
and send local files. Ctrl-C leaves the run going, and the same command attaches to it again. The
slice costs money until you delete it.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tarfile
import tempfile
import time
import uuid
from pathlib import Path

RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
# The environment variables that are passed on to the workers.
KEYS = ("HF_TOKEN", "SERPER_API_KEY", "JUDGE_API_KEY")
# The states of a queued resource that has to be deleted and requested again.
LOST = ("SUSPENDED", "FAILED")
# A worker's states after its host was shut down: restarted since, or ended by SIGTERM or SIGKILL.
INTERRUPTED = {"idle", "143", "137"}
STEADY_SECONDS = 3600  # a run that lasts this long has recovered from its restarts
MARK = "marsjax-state:"  # starts the line on which poll.sh reports a worker's state
SCRIPTS = Path(__file__).with_name("tpu_worker")
CALL_SECONDS = 1800  # a preemption can leave ssh hanging
TRIES = 3


class Slice:
    """A TPU slice, as a queued resource that is driven through gcloud."""

    def __init__(self, options: argparse.Namespace, files: dict[Path, Path]) -> None:
        """`files` are sent with the code, each to its place in a worker's checkout."""
        self.options = options
        self.requests = 0
        """How many times this launcher has requested the slice."""
        self._files = files
        self._is_ours = False  # whether this launcher has requested it, or seen it active
        self._workers = 0

    def command(self, group: str, verb: str, *words: str) -> list[str]:
        """Returns the command line of `gcloud compute tpus <group> <verb>` in this zone."""
        options = self.options
        track = [options.track] if options.track else []
        project = [f"--project={options.project}"] if options.project else []
        place = [f"--zone={options.zone}", *project]
        return ["gcloud", *track, "compute", "tpus", group, verb, *words, *place]

    def gcloud(self, group: str, verb: str, *words: str) -> subprocess.CompletedProcess[str]:
        """Runs `gcloud compute tpus <group> <verb>`, or only prints it in a dry run."""
        command = [*self.command(group, verb, *words), "--quiet"]
        if self.options.dry_run:
            print(shlex.join(command))
            return subprocess.CompletedProcess(command, 0, "", "")
        try:
            return subprocess.run(
                command, capture_output=True, text=True, input="", timeout=CALL_SECONDS
            )
        except subprocess.TimeoutExpired:
            return subprocess.CompletedProcess(command, 1, "", "it timed out")

    def on_workers(self, script: str, *arguments: str) -> subprocess.CompletedProcess[str]:
        """Runs one of the workers' scripts on every worker, over ssh."""
        text = f"set -- {shlex.join(arguments)}\n{(SCRIPTS / script).read_text()}"
        how = "--worker=all", f"--command={text}", "--ssh-flag=-oServerAliveInterval=30"
        return self.gcloud("tpu-vm", "ssh", self.options.name, *how, *self.options.ssh_flag)

    def state(self) -> str:
        """Returns the state of the queued resource, or "" if there is no such slice.

        It exits if the user has deleted the slice, which must not be rented again.
        """
        fields = "--format=value(state.state,state.stateInitiator)"
        found = self.gcloud("queued-resources", "describe", self.options.name, fields)
        words = [] if "NOT_FOUND" in found.stderr else checked(found).stdout.split()
        state, initiator, *_ = [*words, "", ""]
        is_suspended_by_user = state.startswith("SUSPEND") and initiator == "USER"
        if state == "ACTIVE":
            self._is_ours = True
        elif initiator == "SERVICE" and state in ("SUSPENDING", "SUSPENDED", "DELETING"):
            self._is_ours = False
        elif self._is_ours and (is_suspended_by_user or state in ("DELETING", "")):
            sys.exit("the slice was deleted by a user, so no other is requested")
        return state

    def acquire(self) -> None:
        """Waits until the slice is active. It requests one if there is none, or it was lost."""
        options, queued = self.options, False
        while (state := self.state()) != "ACTIVE":
            if state == "FAILED" and queued:
                sys.exit("error: the request failed; `queued-resources describe` says why")
            if state in LOST:
                self._is_ours = False
                checked(self.gcloud("queued-resources", "delete", options.name, "--force"))
            if state in (*LOST, ""):
                self.create()
                queued = True
            if options.dry_run:
                return
            print(f"waiting for the slice ({state or 'requested'})", flush=True)
            time.sleep(options.poll_seconds)

    def create(self) -> None:
        """Requests the slice as a queued resource."""
        options = self.options
        flags = [
            f"--node-id={options.name}",
            f"--accelerator-type={options.type}",
            f"--runtime-version={options.runtime}",
        ]
        if options.spot:
            flags.append("--spot")
        flags += options.create_flag
        checked(self.gcloud("queued-resources", "create", options.name, *flags))
        self._is_ours = True
        self.requests += 1

    def start(self) -> None:
        """Uploads the code, installs it and starts training, on every worker."""
        print("installing on every worker", flush=True)
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary, "marsjax-upload")
            pack_upload(folder, self._files, self.options.requirements)
            self._upload(folder)
        checked(self.on_workers("install.sh"))
        checked(self.on_workers("start.sh", uuid.uuid4().hex, *self.options.flags))

    def _upload(self, folder: Path) -> None:
        def copy(worker: object) -> subprocess.CompletedProcess[str]:
            words = "--recurse", str(folder), f"{self.options.name}:", f"--worker={worker}"
            return self.gcloud("tpu-vm", "scp", *words, *self.options.ssh_flag)

        result = copy("all")
        if "SSH agent" not in result.stderr:
            checked(result)
            return
        # gcloud copies to several workers at once only if its key is in ssh-agent.
        for worker in range(self._workers):
            checked(copy(worker))

    def poll(self) -> set[str]:
        """Prints what is new in process 0's log, and returns the workers' states.

        A state is "running", "idle", "unreachable" or an exit status.
        """
        result, states = self.on_workers("poll.sh"), set()
        self._workers = result.stdout.count(MARK)
        for line in result.stdout.splitlines():
            if line.startswith(MARK):
                states.add(line.removeprefix(MARK))
            else:
                print(line, flush=True)
        if result.returncode:
            states.add("unreachable")
        return states


class GcloudFailed(Exception):
    """A gcloud command failed, or could not reach the workers."""


def checked(result: subprocess.CompletedProcess[str]) -> subprocess.CompletedProcess[str]:
    """Returns `result`, or raises `GcloudFailed` if its command failed."""
    if result.returncode:
        raise GcloudFailed(f"{' '.join(result.args[:5])} failed: {result.stderr.strip()[-2000:]}")
    return result


def pack_upload(folder: Path, files: dict[Path, Path], requirements: Path | None) -> None:
    """Makes `folder`, with what the workers need.

    That is the files that git does not ignore, those that the flags name, the user's requirements,
    and the keys, which a command line would expose.
    """
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(listing, capture_output=True, check=True).stdout.split(b"\0")
    folder.mkdir(mode=0o700)
    with tarfile.open(folder / "code.tar.gz", "w:gz") as archive:
        for name in filter(os.path.isfile, map(os.fsdecode, names)):
            archive.add(name)
        for place, file in files.items():
            archive.add(file, place)
    (folder / "requirements.txt").write_bytes(requirements.read_bytes() if requirements else b"")
    lines = (f"export {key}={shlex.quote(os.environ[key])}\n" for key in KEYS if key in os.environ)
    (folder / "keys").write_text("".join(lines))


def checked_flags(flags: list[str], is_dry_run: bool) -> tuple[list[str], dict[Path, Path]]:
    """Returns train's flags for the workers, and the local files that they name. Faults exit."""
    sys.path.insert(0, os.getcwd())
    try:
        from marsjax import MarsjaxError
        from marsjax.commands.preflight import prepare
    except ImportError as error:
        message = "the flags are not checked, and only the checkout is sent"
        print(f"warning: {error}, so {message}", file=sys.stderr)
        return flags, {}
    try:
        return prepare(flags, is_dry_run)
    except MarsjaxError as error:
        sys.exit(f"error: {error}")


def supervise(tpu: Slice) -> int:
    """Keeps the run going through preemptions, and returns its exit status.

    It returns once the run ends on a slice that is still there, or is interrupted on one slice
    more than `--max_restarts` times in a row.
    """
    options, failures, restarts = tpu.options, 0, 0
    requests = tpu.requests
    while True:
        try:
            tpu.acquire()
            states = tpu.poll()
            if "unreachable" in states:  # it may be running, so start nothing
                raise GcloudFailed("some workers do not answer ssh")
            if "running" not in states:
                tpu.start()
        except GcloudFailed as error:
            failures += 1
            if failures == TRIES:
                raise
            print(f"warning: {error}", file=sys.stderr)
            time.sleep(options.poll_seconds)
            continue
        failures = 0
        if options.dry_run:
            return 0
        started = time.monotonic()
        status = watch(tpu)
        if status is not None:
            return status
        has_recovered = tpu.requests > requests or time.monotonic() - started > STEADY_SECONDS
        restarts, requests = 1 if has_recovered else restarts + 1, tpu.requests
        if restarts > options.max_restarts:
            print(f"error: the run was interrupted {restarts} times in a row", file=sys.stderr)
            return 1
        print("the run was preempted, and will resume, on a new slice if need be", flush=True)


def watch(tpu: Slice) -> int | None:
    """Follows the run to its end, and returns its exit status, or None if it was preempted."""
    while (states := tpu.poll()) != {"0"}:
        time.sleep(tpu.options.poll_seconds)
        if not alive(tpu):
            return None
        if not states & {"running", "unreachable"}:
            if states & INTERRUPTED:  # the other hosts then fail, for want of that one
                return None
            print("error: the run failed; each worker has a marsjax.log", file=sys.stderr)
            return 1
    return 0


def alive(tpu: Slice) -> bool:
    """Returns whether the slice is still active, or True if gcloud cannot say."""
    try:
        return tpu.state() == "ACTIVE"
    except GcloudFailed as error:  # this machine's network, more likely than not
        print(f"warning: {error}", file=sys.stderr)
        return True


def main() -> int:
    """Reads the command line, supervises the run, and returns the exit status."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--name", required=True, help="of the queued resource and its node")
    parser.add_argument("--zone", required=True)
    parser.add_argument("--type", required=True, help="such as v4-32, v5litepod-16 or v6e-32")
    parser.add_argument("--project", default="")
    parser.add_argument("--runtime", default="", help="by default, the type's usual one")
    parser.add_argument("--spot", action="store_true")
    parser.add_argument("--create_flag", action="append", default=[], help="for gcloud's create")
    parser.add_argument("--ssh_flag", action="append", default=[], help="for gcloud's ssh and scp")
    parser.add_argument("--track", choices=("alpha", "beta"), help="gcloud's release track")
    parser.add_argument("--requirements", type=Path, help="a file of more packages to install")
    parser.add_argument("--max_restarts", type=int, default=5, help="in a row, on one slice")
    parser.add_argument("--skip_check", action="store_true", help="send only the checkout")
    parser.add_argument("--poll_seconds", type=float, default=60)
    parser.add_argument("--dry_run", action="store_true", help="print gcloud's commands instead")
    parser.add_argument("flags", nargs="+", help="train's, after --")
    options = parser.parse_args()
    options.runtime = options.runtime or RUNTIMES.get(options.type.partition("-")[0])
    if not options.runtime:
        parser.error(f"--type={options.type} needs --runtime; known: {', '.join(RUNTIMES)}")
    if not any(flag.startswith("--run_dir=gs://") for flag in options.flags):
        parser.error("train needs --run_dir=gs://..., since a slice's disks go with it")
    if not Path("launch/train.py").exists():
        parser.error("run this from the top of the checkout")
    if options.requirements and not options.requirements.is_file():
        parser.error(f"--requirements={options.requirements}: no such file")
    files: dict[Path, Path] = {}
    if not options.skip_check:
        options.flags, files = checked_flags(options.flags, options.dry_run)
    tpu = Slice(options, files)
    try:
        return supervise(tpu)
    except (GcloudFailed, OSError, subprocess.CalledProcessError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        delete = tpu.command("queued-resources", "delete", options.name, "--force")
        print(f"To stop paying for the slice: {shlex.join(delete)}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
