"""The manual's links, its generated pages and its page of metrics."""

import re
import runpy
from pathlib import Path

import pytest

from tests.support.commands import ROOT
from tests.support.manual import documented_keys, undocumented_keys

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_within_the_project_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_generated_pages_are_up_to_date():
    pages = runpy.run_path(str(ROOT / "docs/reference/generate.py"))["pages"]()
    stale = [path.name for path, text in pages.items() if path.read_text("utf-8") != text]
    assert len(pages) == 2 and not stale, "run `make docs`"


def test_every_flag_that_a_page_mentions_exists():
    reference = (ROOT / "docs/reference/flags.md").read_text("utf-8")
    scripts = [*ROOT.glob("launch/*.py"), *ROOT.glob("benchmarks/*.py")]
    known = set(re.findall(r"--([\w<>]+)", reference + "".join(map(Path.read_text, scripts))))
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        for name in re.findall(r"`--(?!xla_)(\w+)[`=]", prose(page)):
            general = re.sub("^(no)?(role|solver|verifier|corrector|system[12])_", "<role>_", name)
            assert {name, general, name.removeprefix("no")} & known, f"{page.name}: --{name}"


def test_every_documented_metric_is_named_in_the_code():
    code = "".join(path.read_text("utf-8") for path in ROOT.glob("marsjax/**/*.py"))
    keys = [key for log in documented_keys().values() for key in log]
    names = {name for key in keys for name in re.findall(r"\w+", key)}
    # The keys for right and wrong solutions are built from their last word.
    stems = {re.sub("(?<=_on_)(right|wrong)$", "", name) for name in names}
    assert len(keys) > 50 and [stem for stem in stems if stem not in code] == []


@pytest.mark.slow
def test_every_metric_of_a_run_is_documented(unbroken):
    assert undocumented_keys(unbroken[0]) == set()
