"""The real TPU compiler accepts the fused loss. Nothing here runs on a TPU."""

import json

import pytest

from tests.support.commands import needs_tpu_compiler, run_script

pytestmark = pytest.mark.slow


def compile_loss(*flags):
    result = run_script("benchmarks/loss.py", "--no-plain", *flags, timeout=600, optimized=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout.splitlines()[-1])


@needs_tpu_compiler
@pytest.mark.parametrize("cores", [{"v4": 2, "v5e": 1}, {"v5p": 2, "v6e": 1}])
def test_full_size_on_every_generation(cores):
    results = compile_loss("--chips", *cores)
    assert {chip: row["cores"] for chip, row in results.items()} == cores
    for row in results.values():
        assert row["kernels"] == 2
        assert row["temporaries_gib"] + row["outputs_gib"] <= 3.5
        assert row["products"] == 4


@needs_tpu_compiler
def test_ragged_float32_and_sharded():
    flags = "--tokens=300", "--hidden=576", "--vocab=49154", "--dtype=float32", "--sharded"
    assert [row["kernels"] for row in compile_loss(*flags, "--chips", "v4", "v6e").values()] == [
        2,
        2,
    ]
