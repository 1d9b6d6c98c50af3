"""What must be settled before JAX looks for devices."""

import glob
import importlib.util
import os

_TPU_FILES = ("/dev/accel[0-9]*", "/dev/vfio/[0-9]*")
_GPU_FILES = ("/dev/nvidia*", "/dev/dxg", "/dev/kfd")


def has_tpu() -> bool:
    return bool(importlib.util.find_spec("libtpu")) and any(map(glob.glob, _TPU_FILES))


def prepare() -> None:
    # With no TPU attached, libtpu would ask the cloud's metadata server about one.
    if importlib.util.find_spec("libtpu") and not has_tpu():
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
        os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
        os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")  # only its compiler is wanted
        if not any(map(glob.glob, _GPU_FILES)):
            os.environ.setdefault("JAX_PLATFORMS", "cpu")
    # JAX would leave a quarter of a GPU unused.
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")
    # transformers warns that torch is missing, which marsjax does not need.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
