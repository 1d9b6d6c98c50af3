import subprocess
import sys

import marsjax
from tests.support.commands import ROOT


def test_the_public_interface_needs_no_jax():
    check = "import sys, marsjax; sys.exit(bool({'jax', 'torch'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", check], cwd=ROOT).returncode == 0


def test_the_manual_names_the_whole_public_interface():
    manual = (ROOT / "docs/systems.md").read_text()
    assert [name for name in marsjax.__all__ if f"`{name}" not in manual] == []
