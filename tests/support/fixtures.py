import functools
import shutil

import jax
import pytest
from jax._src import compiler

from tests.support.compiler import DEFAULT_OPTIONS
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


@pytest.fixture
def optimized(monkeypatch):
    """Compiles as a user's run does, in this process, for programs that run for a long time."""
    quick_options = compiler.get_compile_options

    def default_options(*arguments, env_options_overrides=None, **others):
        # XLA reads its flags once, so only a program's own options can undo them.
        overrides = DEFAULT_OPTIONS | (env_options_overrides or {})
        return quick_options(*arguments, env_options_overrides=overrides, **others)

    monkeypatch.setattr(compiler, "get_compile_options", default_options)
    was_disabled = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", was_disabled)
