import errno
import json
import time

import pytest
from etils import epath

from marsjax import MarsjaxError
from marsjax.store import lock
from marsjax.store.lock import RunLock


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_BEAT_SECONDS", 0.1)
    return epath.Path(tmp_path)


@pytest.fixture(params=["disk", "bucket"])
def anywhere(request, folder, monkeypatch):
    def no_locks(*args):
        raise OSError(errno.ENOSYS, "no locks here")

    if request.param == "bucket":
        monkeypatch.setattr(lock.fcntl, "flock", no_locks)
        monkeypatch.setattr(lock, "_MISSED_BEATS", 10)
    return folder


def test_a_folder_in_use_is_refused_until_it_is_freed(anywhere):
    first = RunLock(anywhere)
    with pytest.raises(MarsjaxError, match=r"in use by another run \(process \d+ on "):
        RunLock(anywhere)
    first.check()
    first.close()
    RunLock(anywhere).close()
    assert not list(anywhere.iterdir())


@pytest.mark.parametrize("left", ['{"host": "elsewhere", "pid": 1, "id": "a"}', "", "[1]"])
def test_a_dead_runs_claim_blocks_nobody(anywhere, left):
    (anywhere / "claim.json").write_text(left)
    ours = RunLock(anywhere)
    assert json.loads((anywhere / "claim.json").read_text())["id"] != "a"
    ours.close()


def test_a_run_whose_folder_was_taken_stops_and_leaves_the_new_claim(folder):
    frozen, deadline = RunLock(folder), time.monotonic() + 20
    with pytest.raises(MarsjaxError, match="process 7 on elsewhere"):
        while time.monotonic() < deadline:
            (folder / "claim.json").write_text('{"host": "elsewhere", "pid": 7, "id": "a"}')
            time.sleep(0.15)
            frozen.check()
    frozen.close()
    assert (folder / "claim.json").exists()
