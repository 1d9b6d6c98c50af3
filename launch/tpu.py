"""Trains on a Cloud TPU slice through gcloud, and goes on after a preemption.

    python launch/tpu.py --name=mars --zone=us-east5-b --type=v6e-32 --spot -- \\
        --flagfile=mars_8b --train_data=gs://bucket/tasks.jsonl --run_dir=gs://bucket/run

Run it from the checkout. It needs only gcloud and git. Ctrl-C leaves the run going, and the same
command attaches to it again. The slice costs money until you delete it.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tarfile
import tempfile
import time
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
SAVED_ON_SIGTERM = "143"
MARK = "marsjax-state:"  # starts the line on which a worker reports its state
CALL_SECONDS = 1800  # a preemption can leave ssh hanging
TRIES = 3

# A TPU VM's own Python is too old, so uv brings one.
INSTALL = """set -e
chmod 600 marsjax-upload/keys
rm -rf marsjax && mkdir marsjax && tar -xzf marsjax-upload/code.tar.gz -C marsjax
apt='sudo apt-get -qq -y -o DPkg::Lock::Timeout=600'  # a new VM is busy with its own upgrades
command -v bwrap || { $apt update && $apt install bubblewrap; }
python3 -m pip install --quiet --user uv
test -d marsjax-venv || python3 -m uv venv --quiet --python 3.12 marsjax-venv
cd marsjax
python3 -m uv pip install --quiet --python ../marsjax-venv -c constraints.txt -e '.[tpu]'
"""
# Starts training in the background. Its process id, log and exit status go to files.
START = """rm -f marsjax.status marsjax.shown
(
  . marsjax-upload/keys
  cd marsjax
  nohup sh -c '../marsjax-venv/bin/python -u launch/train.py "$@"; echo $? > ../marsjax.status' \\
    marsjax {flags} > ../marsjax.log 2>&1 < /dev/null &
  echo $! > ../marsjax.pid
)
"""
# Prints the new lines of process 0's log, and then the worker's state.
# JAX numbers the processes by the chips' places, so each worker's log says whether it is 0's.
POLL = f"""if test -s marsjax.status; then state=$(cat marsjax.status)
elif grep -qs launch/train.py "/proc/$(cat marsjax.pid 2> /dev/null)/cmdline"; then state=running
else state=$(cat marsjax.status 2> /dev/null || echo idle); fi
if grep -qs '^process 0 of' marsjax.log || ! grep -qs '^process [0-9]* of' marsjax.log; then
  lines=$(cat marsjax.log 2> /dev/null | wc -l) shown=$(cat marsjax.shown 2> /dev/null || echo 0)
  head -n "$lines" marsjax.log 2> /dev/null | tail -n "+$((shown + 1))"
  echo "$lines" > marsjax.shown
else case "$state" in running | 0 | 143) ;; *) tail -n 3 marsjax.log ;; esac; fi
echo "{MARK}$state"
"""


class Slice:
    """A TPU slice, as a queued resource that is driven through gcloud."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options

    def gcloud(self, group: str, verb: str, *words: str) -> subprocess.CompletedProcess[str]:
        """Runs `gcloud compute tpus <group> <verb>`, or only prints it in a dry run."""
        place = [f"--zone={self.options.zone}", "--quiet"]
        if self.options.project:
            place.append(f"--project={self.options.project}")
        command = ["gcloud", "compute", "tpus", group, verb, *words, *place]
        if self.options.dry_run:
            print(shlex.join(command))
            return subprocess.CompletedProcess(command, 0, "", "")
        try:
            return subprocess.run(
                command, capture_output=True, text=True, input="", timeout=CALL_SECONDS
            )
        except subprocess.TimeoutExpired:
            return subprocess.CompletedProcess(command, 1, "", "it timed out")

    def on_workers(self, script: str) -> subprocess.CompletedProcess[str]:
        """Runs a shell script on every worker, over ssh."""
        how = "--worker=all", f"--command={script}", "--ssh-flag=-oServerAliveInterval=30"
        return self.gcloud("tpu-vm", "ssh", self.options.name, *how)

    def state(self) -> str:
        """Returns the state of the queued resource, or "" if there is no such slice."""
        found = self.gcloud(
            "queued-resources", "describe", self.options.name, "--format=value(state.state)"
        )
        return "" if "NOT_FOUND" in found.stderr else checked(found).stdout.strip()

    def acquire(self) -> None:
        """Waits until the slice is active. It requests one if there is none, or it was lost."""
        options, queued = self.options, False
        while (state := self.state()) != "ACTIVE":
            if state == "FAILED" and queued:
                sys.exit("error: the request failed; `queued-resources describe` says why")
            if state in LOST:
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

    def start(self) -> None:
        """Uploads the code, installs it and starts training, on every worker."""
        print("installing on every worker", flush=True)
        with tempfile.TemporaryDirectory() as temporary:
            upload = pack_upload(Path(temporary, "marsjax-upload"))
            target = f"{self.options.name}:"
            checked(self.gcloud("tpu-vm", "scp", "--recurse", str(upload), target, "--worker=all"))
        checked(self.on_workers(INSTALL))
        checked(self.on_workers(START.format(flags=shlex.join(self.options.flags))))

    def poll(self) -> set[str]:
        """Prints what is new in process 0's log, and returns the workers' states.

        A state is "running", "idle", "unreachable" or an exit status.
        """
        result, states = self.on_workers(POLL), set()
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


def pack_upload(folder: Path) -> Path:
    """Makes `folder`, with what the workers need, and returns it.

    That is the files that git does not ignore, and the keys, which a command line would expose.
    """
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(listing, capture_output=True, check=True).stdout.split(b"\0")
    folder.mkdir(mode=0o700)
    with tarfile.open(folder / "code.tar.gz", "w:gz") as archive:
        for name in filter(os.path.isfile, map(os.fsdecode, names)):
            archive.add(name)
    lines = (f"export {key}={shlex.quote(os.environ[key])}\n" for key in KEYS if key in os.environ)
    (folder / "keys").write_text("".join(lines))
    return folder


def supervise(tpu: Slice) -> int:
    """Keeps the run going through preemptions, and returns its exit status.

    It returns once the run ends on a slice that is still there.
    """
    options, failures = tpu.options, 0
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
        status = watch(tpu)
        if status is not None:
            return status
        print("the run was preempted, and will resume, on a new slice if need be", flush=True)


def watch(tpu: Slice) -> int | None:
    """Follows the run to its end, and returns its exit status, or None if it was preempted."""
    while (states := tpu.poll()) != {"0"}:
        time.sleep(tpu.options.poll_seconds)
        if not alive(tpu) or states == {SAVED_ON_SIGTERM}:
            return None
        if not states & {"running", "unreachable"}:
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
    try:
        return supervise(Slice(options))
    except (GcloudFailed, OSError, subprocess.CalledProcessError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        delete = f"gcloud compute tpus queued-resources delete {options.name} --force"
        print(f"To stop paying for the slice: {delete} --zone={options.zone}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
