import json

import pytest

from tests.support.commands import run_script


@pytest.mark.slow
@pytest.mark.extended
def test_the_accelerator_benchmark_passes_on_a_cpu():
    result = run_script("benchmarks/accelerator.py", timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    figures = json.loads(result.stdout.splitlines()[-1])
    assert len(figures["errors"]) == 4 and max(figures["errors"].values()) < 1e-4
    assert figures["logprob_gap"] < 1e-4 and figures["decode_floor"] > 0


@pytest.mark.slow
@pytest.mark.extended
def test_segments_halve_the_decode_steps_of_a_trained_token():
    result = run_script("benchmarks/pipeline.py", "--updates=4")
    assert result.returncode == 0, result.stderr[-3000:]
    figures = json.loads(result.stdout.splitlines()[-1])
    plain, segmented = figures["synchronous"], figures["pipelined with segments"]
    assert segmented["decode_steps"] < plain["decode_steps"] / 2
    assert segmented["prefilled_again"] > 0 == plain["prefilled_again"]
