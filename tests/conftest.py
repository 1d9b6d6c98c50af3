import gc
import importlib.util
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.support.compiler import compiler_settings

# Before JAX is imported: libtpu must never look for the cloud's metadata server.
os.environ.update(
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
)

# One compilation for equal programs, in every test process and every process that they start.
_OWNS_COMPILED = "JAX_COMPILATION_CACHE_DIR" not in os.environ
if _OWNS_COMPILED:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="marsjax-compiled-")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.02"
# The tiny model's programs take far longer to optimise than to run.
os.environ.update(compiler_settings(os.environ.get("JAX_DISABLE_MOST_OPTIMIZATIONS") == "0"))

# Imports and tracing make millions of objects, which Python would search for cycles too often.
gc.set_threshold(20_000)

import jax  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)

pytest_plugins = ["tests.support.fixtures"]


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=2, help="SIGKILLs in each run of test_kills.py")


def pytest_collection_finish():
    gc.freeze()  # what is imported stays, so no later collection need look at it


def pytest_unconfigure():
    if _OWNS_COMPILED:
        shutil.rmtree(os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)


@pytest.fixture(autouse=True)
def own_thread_count():
    """A command may set XLA's threads, which a later test's subprocess would inherit."""
    yield
    os.environ.pop("PJRT_NPROC", None)


@pytest.fixture(autouse=True)
def _bounded_memory_maps():
    """Each compiled kernel has its own maps, and Linux by default allows a process 65,530."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def shared_data():
    path = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not path.is_dir():
        unavailable("the public data files are not in ../shared/data")
    return path


@pytest.fixture(scope="session")
def smollm():
    from marsjax import MarsjaxError
    from marsjax.models.source import open_model

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        open_model(name)
    except MarsjaxError as error:
        if "download failed" not in str(error):
            raise
        unavailable(str(error))
    return name


@pytest.fixture(scope="session")
def tpu_compiler():
    if not importlib.util.find_spec("libtpu"):
        unavailable("the TPU compiler is not installed; it is in the tpu extra, on x86-64 Linux")


@pytest.fixture(scope="session")
def gpu_compiler():
    from marsjax.devices.environment import has_cuda_plugin

    if not has_cuda_plugin():
        unavailable("the GPU compiler is not installed; it is in the cuda extra, on Linux")


def pytest_runtest_setup(item):
    if item.get_closest_marker("hopper") and jax.__version_info__ < (0, 11, 2):
        unavailable("the GPU kernels need JAX 0.11.2 or later, and so Python 3.12")


@pytest.fixture(scope="session")
def sandbox():
    from marsjax import MarsjaxError
    from marsjax.tools.python.sandbox import PythonTool

    tool = PythonTool(seconds=3, memory_bytes=2**29)
    try:
        tool.check()
    except MarsjaxError as error:
        unavailable(str(error))
    return tool


@pytest.fixture(autouse=True)
def _private_cache(tmp_path_factory, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setenv("HF_HOME", constants.HF_HOME)  # which would otherwise move too
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
