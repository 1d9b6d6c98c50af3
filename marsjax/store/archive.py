"""A pipeline's snapshot as a file: a zip of JSON, and of the per-token columns as raw arrays.

Open tasks hold tens of millions of tokens, which JSON would make slow and several times larger.
Zip's checksums show any damage.
"""

import json
import zipfile
from typing import IO, Any

import numpy as np

from marsjax.records import Reply, Sample, route_array

_JSON, _ARRAYS = "snapshot.json", "arrays.bin"
_COLUMNS = {"tokens": "<i4", "logprobs": "<f4", "versions": "<i4"}


def write_snapshot(file: IO[bytes], snapshot: Any) -> None:
    """`snapshot` is plain data, `Reply`s and `Sample`s. No key in it may start with "$"."""
    with zipfile.ZipFile(file, "w") as archive:
        with archive.open(_ARRAYS, "w", force_zip64=True) as arrays:
            offset = 0

            def encode(value: Any) -> Any:
                nonlocal offset
                if isinstance(value, np.ndarray):
                    start, offset = offset, offset + arrays.write(value.tobytes())
                    return {"$array": [value.dtype.str, value.shape, start]}
                fields = vars(value) | {"routes": route_array(value.routes)}
                if isinstance(value, Sample):
                    return {"$sample": fields}
                return {"$reply": fields | {k: np.array(fields[k], t) for k, t in _COLUMNS.items()}}

            text = json.dumps(snapshot, default=encode)
        archive.writestr(_JSON, text, zipfile.ZIP_DEFLATED, compresslevel=1)


def read_snapshot(file: IO[bytes]) -> Any:
    with zipfile.ZipFile(file) as archive:
        arrays = archive.read(_ARRAYS)

        def decode(saved: dict[str, Any]) -> Any:
            match saved:
                case {"$array": [dtype, shape, start]}:
                    return np.ndarray(shape, dtype, arrays, start).copy()
                case {"$sample": fields}:
                    return Sample(**fields | {"routes": tuple(map(bytes, fields["routes"]))})
                case {"$reply": fields}:
                    lists = {name: fields[name].tolist() for name in _COLUMNS}
                    return Reply(**fields | lists | {"routes": list(map(bytes, fields["routes"]))})
            return saved

        return json.loads(archive.read(_JSON), object_hook=decode)
