"""Runs the project's scripts as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.compiler import compiler_settings

ROOT = Path(__file__).resolve().parents[2]
CASES = ROOT / "tests/cases"


def needs_tpu_compiler(test):
    return pytest.mark.tpu_compiler(pytest.mark.usefixtures("tpu_compiler")(test))


def run_script(script, *arguments, timeout=300, cwd=None, optimized=False):
    return subprocess.run(
        [sys.executable, str(ROOT / script), *arguments],
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=cwd,
        env={
            **os.environ,
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # tests run side by side
            **compiler_settings(optimized),
        },
    )


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
