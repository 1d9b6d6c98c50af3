"""What must be settled before JAX looks for devices."""

import glob
import os


def prepare() -> None:
    # With libtpu installed and no TPU attached, it would ask the cloud's metadata server for one.
    if not (glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*")):
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
        os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
        if (
            not glob.glob("/dev/nvidia*")
            and not os.path.exists("/dev/dxg")
            and not os.path.exists("/dev/kfd")
        ):
            os.environ.setdefault("JAX_PLATFORMS", "cpu")
    # transformers warns that torch is missing, which marsjax does not need.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
