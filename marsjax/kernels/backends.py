"""What the learner's kernels have in common."""

from jax.sharding import Mesh

from marsjax import mesh as meshes
from marsjax.errors import require

LANES = 128
"""Of a TPU's vector registers."""


def choose_backend(backend: str, mesh: Mesh, flag: str) -> str:
    """Only "auto" chooses: a back end that is named is used or refused."""
    platform = meshes.platform(mesh)
    if backend == "auto":
        return "pallas" if platform == "tpu" else "xla"
    require(
        backend != "pallas" or platform == "tpu",
        f"--{flag}=pallas needs a TPU, and the devices are {platform}; "
        "use xla, or interpret to run the TPU kernel slowly",
    )
    return backend
