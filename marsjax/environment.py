"""What must be settled before JAX looks for devices."""

import glob
import importlib.util
import os
import sys
from pathlib import Path

_TPU_FILES = ("/dev/accel[0-9]*", "/dev/vfio/[0-9]*")
_GPU_FILES = ("/dev/nvidia*", "/dev/dxg", "/dev/kfd")
_HUGE_PAGES = "/sys/kernel/mm/transparent_hugepage/enabled"


def has_tpu() -> bool:
    return bool(importlib.util.find_spec("libtpu")) and any(map(glob.glob, _TPU_FILES))


def has_accelerator() -> bool:
    return has_tpu() or any(map(glob.glob, _GPU_FILES))


def prepare() -> None:
    # With no TPU attached, libtpu would ask the cloud's metadata server about one.
    if importlib.util.find_spec("libtpu") and not has_tpu():
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
        os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
        os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")  # only its compiler is wanted
        if not has_accelerator():
            os.environ.setdefault("JAX_PLATFORMS", "cpu")
    # JAX would leave a quarter of a GPU unused.
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")
    # transformers warns that torch is missing, which marsjax does not need.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def restart_with_huge_pages() -> None:
    """Runs this program again, where its arrays will live in the CPU's memory. Call it first.

    The kernel clears each large array page by page. glibc can ask for larger pages, but reads
    that setting only as a process starts.
    """
    on_request = os.path.exists(_HUGE_PAGES) and "[madvise]" in Path(_HUGE_PAGES).read_text()
    if on_request and "GLIBC_TUNABLES" not in os.environ and not has_accelerator():
        os.environ["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
