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


def test_the_list_of_commands_needs_no_jax():
    check = "from marsjax import cli; import sys; cli.main([]); sys.exit('jax' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", check], cwd=ROOT, capture_output=True, text=True)
    scripts = {path.stem for path in (ROOT / "launch").glob("*.py")} - {"tpu"}
    assert result.returncode == 0 and len(scripts) == 7
    assert {line.split()[0] for line in result.stdout.splitlines()[2:]} == scripts
