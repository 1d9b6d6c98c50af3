import pytest

from marsjax import MarsjaxError, grade_math
from marsjax.commands.parsing import TRAIN
from marsjax.store.run_flags import text_of
from marsjax.store.saved_run import SavedRun
from tests.support.commands import ROOT

CUSTOM = """
from __future__ import annotations
import dataclasses
import marsjax

def always(text, answers):
    return 1

@dataclasses.dataclass(frozen=True)
class Poet(marsjax.System):
    poet: marsjax.Role = marsjax.Role("poet", temperature=0.5)
    verses: int = marsjax.option(3, "How many.", minimum=1)
    rhyme: str | None = None

    async def rollout(self, ctx, task): ...
    async def answer(self, ctx, question): ...

class Undecorated(Poet):
    lines: int = 1

@dataclasses.dataclass(frozen=True)
class Clash(Poet):
    steps: int = 1

@dataclasses.dataclass(frozen=True)
class Selective(Poet):
    min_passes: int = 1

class Bare(Poet):
    verses = 9

class Blocking(Poet):
    def rollout(self, ctx, task): ...

@dataclasses.dataclass(frozen=True)
class Roleless(Poet):
    judge: marsjax.Role | None = None

class Mute(marsjax.System): ...
"""


def config(*arguments):
    return TRAIN.config_from_flags(["--flagfile=smoke", *arguments])


@pytest.fixture
def custom(tmp_path):
    (path := tmp_path / "poet.py").write_text(CUSTOM)
    return ["--model=tiny", "--train_data=arithmetic"], path


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.flags")), ids=lambda p: p.stem)
def test_shipped_configs_parse_by_path_and_by_name(path):
    assert TRAIN.config_from_flags([f"--flagfile={path}"]) == TRAIN.config_from_flags(
        ["--flagfile", path.stem]
    )
    assert path.read_text().startswith(f"# python launch/train.py --flagfile=configs/{path.name}")


def test_later_flags_win_and_roles_have_their_own():
    parsed = config("--steps", "9", "--verifier_top_k=3", "--solver_stop=a,b", "--nodeterministic")
    assert (parsed.run.steps, parsed.pipeline.deterministic) == (9, False)
    assert (parsed.system.verifier.top_k, parsed.system.solver.top_k) == (3, 0)
    assert parsed.system.solver.stop == ("a", "b") and parsed.system.grader is grade_math


def test_the_resolved_flags_give_the_same_run(tmp_path):
    flags = TRAIN.config_from_flags(
        ["--flagfile=smoke", '--solver_stop=["\\n\\n", ", "]', "--train_roles=solver"]
    )
    text = "".join(f"--{name}={value}\r\n" for name, value in flags.settings.stored().items())
    (path := tmp_path / "flags.txt").write_text(text, encoding="utf-16")
    assert TRAIN.config_from_flags([f"--flagfile={path}"]) == flags
    assert flags.system.solver.stop == ("\n\n", ", ")
    assert "grader" not in flags.settings.stored() and "marsjax:grade_math" in TRAIN.help([])


@pytest.mark.parametrize("rhyme", ["a\n--seed=3\n# b", " a ", "a\u2028b", '"a"', "\udc80", ""])
def test_any_text_comes_back_from_a_flag_file(custom, rhyme, tmp_path):
    chosen = f"--system={custom[1]}:Poet", f"--rhyme={rhyme}", f"--run_dir={tmp_path}"
    flags = TRAIN.config_from_flags([*custom[0], *chosen])
    (tmp_path / "flags.txt").write_text(text_of(flags.settings.stored()))
    (tmp_path / "run.json").write_text('{"format_version": 1}')
    assert TRAIN.config_from_flags([f"--flagfile={tmp_path}/flags.txt"]) == flags
    assert SavedRun(str(tmp_path)).flags == flags.settings.stored()


@pytest.mark.parametrize("name", ["step", "output", "question", "show_thinking", "topology"])
def test_a_flag_that_only_another_command_has_is_kept_from_systems(custom, name):
    basics, path = custom
    path.write_text(CUSTOM.replace("    min_passes: int", f"    {name}: int"))
    with pytest.raises(MarsjaxError, match=f"'{name}' is already a flag of another command"):
        TRAIN.config_from_flags([*basics, f"--system={path}:Selective"])


def test_a_users_system_brings_its_own_flags(custom):
    basics, path = custom
    chosen = f"--system={path}:Poet", "--verses=5", "--poet_top_p=0.9", f"--grader={path}:always"
    system = TRAIN.config_from_flags([*basics, *chosen]).system
    assert (system.verses, system.rhyme, system.grader("", ())) == (5, None, 1)
    assert (system.poet.temperature, system.poet.top_p) == (0.5, 0.9)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Undecorated", "needs the decorator"),
        ("Clash", "'steps' is already a flag"),
        ("Selective", "'min_passes' is already a flag of another command"),
        ("Bare", "verses needs a type annotation"),
        ("Blocking", "rollout must be an async def"),
        ("Roleless", "'judge' needs a Role"),
        ("Mute", "must define rollout"),
        ("always", "not a subclass"),
        ("Absent", "has no attribute 'Absent'"),
    ],
)
def test_a_faulty_system_is_refused(custom, name, cause):
    basics, path = custom
    with pytest.raises(MarsjaxError, match=cause):
        TRAIN.config_from_flags([*basics, f"--system={path}:{name}"])


def test_faulty_flag_files(tmp_path):
    (path := tmp_path / "mine.flags").write_text("--flagfile=mine.flags")
    with pytest.raises(MarsjaxError, match="includes itself"):
        TRAIN.config_from_flags([f"--flagfile={path}"])
    path.write_text("# note\nsteps=3")
    with pytest.raises(MarsjaxError, match="line 2: expected --name=value"):
        TRAIN.config_from_flags([f"--flagfile={path}"])
    path.write_bytes(b"--steps=3\n--run_dir=caf\xe9")
    with pytest.raises(MarsjaxError, match=r"not UTF-8.*line 2"):
        TRAIN.config_from_flags([f"--flagfile={path}"])
    for depth in range(100):
        (tmp_path / str(depth)).write_text(f"--flagfile={depth + 1}")
    with pytest.raises(MarsjaxError, match="over 64 deep"):
        TRAIN.config_from_flags([f"--flagfile={tmp_path}/0"])


def test_a_flag_file_as_people_type_it(tmp_path):
    (path := tmp_path / "mine.flags").write_bytes(
        b"\xef\xbb\xbf# caf\xc3\xa9\r\n\r\n\t--steps = 7 \r"
    )
    assert config(f"--flagfile={path}") == config("--steps=7")


def test_a_system_brings_its_methods_defaults_and_a_flag_overrides_them():
    basics = "--model=tiny", "--train_data=arithmetic"
    assert TRAIN.config_from_flags(basics).objective.mask_mastered
    assert not TRAIN.config_from_flags([*basics, "--nomask_mastered"]).objective.mask_mastered
    research = TRAIN.config_from_flags([*basics, "--system=research"])
    assert research.learner.loss_mean == "role" and not research.objective.mask_mastered
