import functools
import shutil

import pytest

from tests.support.recipes import recipe_flags
from tests.support.runs import state_of, train


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("unbroken")
    return run_dir, state_of(train(run_dir))


@pytest.fixture
def halfway(unbroken, tmp_path):
    """As if the run had died after logging step 4, with step 2 its last checkpoint."""
    run_dir = shutil.copytree(unbroken[0], tmp_path / "run")
    shutil.rmtree(run_dir / "checkpoints/4")
    return run_dir


@pytest.fixture
def recipe(tmp_path):
    return functools.partial(recipe_flags, tmp_path)
