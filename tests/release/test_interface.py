"""Whatever a release offered, a program may rely on. Each JSON file here pins one release."""

import json
from pathlib import Path

import pytest

from tests.release.interface import describe

PINS = sorted(Path(__file__).parent.glob("*.json"))


@pytest.fixture(scope="module")
def current():
    return describe()


@pytest.fixture(params=PINS, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


def flag_breaks(released, current):
    """Returns each released flag that is gone, or has another type or default or fewer choices."""
    breaks = []
    for command, flags in released.items():
        for name, old in flags.items():
            new = current[command].get(name)
            if new is None or not accepts_every_old_value(old, new):
                breaks.append(f"{command} --{name}")
    return breaks


def accepts_every_old_value(old, new):
    if (new["type"], new["default"]) != (old["type"], old["default"]):
        return False
    return not new["choices"] or set(old["choices"] or [None]) <= set(new["choices"])


def accepts_every_old_call(old, new):
    """Old parameters keep their names, defaults and places, and new ones have defaults."""
    old_positional, new_positional = (
        [parameter for parameter in each if "positional" in parameter[1]] for each in (old, new)
    )
    added = [parameter for parameter in new if parameter not in old]
    return (
        all(parameter in new for parameter in old)
        and new_positional[: len(old_positional)] == old_positional
        and all(default is not None or "variadic" in kind for _, kind, default in added)
    )


def test_every_script_config_and_launcher_flag_remains(released, current):
    for part in ("scripts", "configs", "tpu_launcher"):
        assert released[part] and set(released[part]) <= set(current[part])


def test_every_flag_keeps_its_type_default_and_choices(released, current):
    """But for --picking, whose old default ruined the Verifier. Stored runs keep that one."""
    breaks = flag_breaks(released["flags"], current["flags"])
    assert breaks == [f"{c} --picking" for c in released["flags"] if c.endswith("--system=svc")]
    old, new = (each["flags"]["train --system=svc"]["picking"] for each in (released, current))
    assert accepts_every_old_value(old | {"default": "weighted"}, new)


def test_every_public_name_keeps_its_signature(released, current):
    for name, old in released["python"].items():
        new = current["python"][name]
        assert new["kind"] == old["kind"], name
        assert accepts_every_old_call(old.get("parameters", []), new.get("parameters", [])), name


@pytest.mark.parametrize(
    ("change", "breaks"),
    [
        ({"choices": ["a", "b", "c"]}, False),
        ({"choices": None}, False),
        ({"choices": ["a"]}, True),
        ({"default": "b"}, True),
        ({"type": "a switch"}, True),
    ],
)
def test_which_changes_to_a_flag_count_as_breaks(change, breaks):
    old = {"type": "text", "default": "a", "choices": ["a", "b"]}
    assert bool(flag_breaks({"train": {"x": old}}, {"train": {"x": old | change}})) == breaks


def test_which_changes_to_a_signature_count_as_breaks():
    text, count = ["text", "positional or keyword", None], ["count", "positional or keyword", "1"]
    assert accepts_every_old_call([text], [text, count])
    assert not accepts_every_old_call([text, count], [text])
    assert not accepts_every_old_call([text], [count, text])
    assert not accepts_every_old_call([text], [text, ["seed", "keyword-only", None]])
