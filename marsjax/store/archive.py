"""A tree of plain data and arrays as one zip file: JSON, and the arrays' raw bytes beside it.

Open tasks hold tens of millions of tokens, which JSON would make slow and several times larger.
Zip's checksums show any damage.
"""

import json
import zipfile
from typing import IO, Any

import numpy as np

_JSON, _ARRAYS = "snapshot.json", "arrays.bin"


def write_archive(file: IO[bytes], tree: Any) -> None:
    """Writes plain data and NumPy arrays. No dict in `tree` may have the key "$array"."""
    with zipfile.ZipFile(file, "w") as archive:
        with archive.open(_ARRAYS, "w", force_zip64=True) as arrays:
            offset = 0

            def write_array(array: np.ndarray) -> dict[str, Any]:
                nonlocal offset
                start = offset
                offset += arrays.write(array.tobytes())
                return {"$array": [array.dtype.str, array.shape, start]}

            text = json.dumps(tree, default=write_array)
        archive.writestr(_JSON, text, zipfile.ZIP_DEFLATED, compresslevel=1)


def read_archive(file: IO[bytes]) -> Any:
    """Returns the tree that `write_archive` wrote."""
    with zipfile.ZipFile(file) as archive:
        arrays = archive.read(_ARRAYS)

        def read_array(saved: dict[str, Any]) -> Any:
            if "$array" not in saved:
                return saved
            dtype, shape, start = saved["$array"]
            return np.ndarray(shape, dtype, arrays, start).copy()

        return json.loads(archive.read(_JSON), object_hook=read_array)
