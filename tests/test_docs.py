"""The docs' examples work, their lists are whole, and their links lead somewhere."""

import re

import pytest

from opforge import project
from opforge.explain.dump import dump_ir
from opforge.frontend.environment import torch_functions, unreserved
from opforge.ir import builtins
from opforge.spec import keys
from support.projects import ROOT, load_library, write_project

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.S | re.M)
    return [text for label, text in found if label == language]


def programs(library):
    """Those of `my_ops` build a library of their own, and have a test file each."""
    return [
        pytest.param(code, id=page.name)
        for page in PAGES
        for code in blocks(page, "python")
        if library in code
    ]


@pytest.mark.compiled
@pytest.mark.parametrize("code", programs("opforge_ops"))
def test_a_program_runs(code):
    exec(code, {})


@pytest.mark.compiled
@pytest.mark.xdist_group("real_ops")
@pytest.mark.parametrize("code", programs("real_ops"))
def test_a_program_of_the_example_project_runs(code):
    load_library("real_ops")
    exec(code, {})


# The recipes are whole projects, which tests/examples builds.
WITH_YAML = [p for p in PAGES if blocks(p, "yaml") and p.name != "recipes.md"]


@pytest.mark.parametrize("page", WITH_YAML, ids=lambda page: page.name)
def test_the_yaml_of_a_page_generates(tmp_path, page):
    """A page's blocks make one project, each continuing the file that it belongs to."""
    ops, entries = "", ""
    for text in blocks(page, "yaml"):
        if re.search(r"^- name:", text, re.M):
            entries += text
        else:
            ops += text
    if not re.search(r"^library:", ops, re.M):
        ops = f"library: my_ops\nops:\n{ops}"
    for source in re.findall(r"[\w/]+\.(?:cpp|cuh?|h)\b", ops):
        (tmp_path / source).parent.mkdir(exist_ok=True)
        (tmp_path / source).touch()
    _, changes = project.generate(write_project(tmp_path, ops, entries))
    assert changes.writes


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_body_hides_in_a_block_that_is_not_checked(page):
    for text in blocks(page, "text") + blocks(page, ""):
        assert not re.search(r"grid\(|\breturn |^- (func|name):", text, re.M), text


def test_the_ir_that_the_architecture_shows_is_current(tmp_path):
    """Each block has the heading of a part of the dump, and some of its lines."""
    page = ROOT / "docs/architecture.md"
    [ops], shown = blocks(page, "yaml"), blocks(page, "ir")
    folder = write_project(tmp_path, f"library: my_ops\nops:\n{ops}")
    parts = [part.splitlines() for part in dump_ir(folder, "row_norms").split("\n\n")]
    assert shown
    for heading, *lines in map(str.splitlines, shown):
        dumped = iter(next(part for part in parts if part[0] == heading))
        for line in (line for line in lines if line.strip() != "..."):
            pattern = ".*".join(map(re.escape, line.split("...")))
            assert any(re.fullmatch(pattern, each) for each in dumped), (heading, line)


def quoted(page, start, end):
    """The words in code spans, between two marks."""
    text = (ROOT / "docs" / page).read_text().partition(start)[2].partition(end)[0]
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]*)`", text))))


def test_every_built_in_is_listed():
    listed = quoted("language.md", "## Built-ins", "## Types")
    assert {*builtins.FUNCTIONS, *builtins.CONSTANTS, *unreserved()} <= listed


def test_the_torch_functions_of_pointwise_formulas_are_listed():
    assert quoted("yaml.md", "\n> ", "\n\n") == torch_functions().keys() - unreserved()


def test_every_key_has_a_row():
    page = (ROOT / "docs/yaml.md").read_text().partition("### Arguments")[0]
    assert set(re.findall(r"^\| `(\w+)` \|", page, re.M)) == {*keys.LIBRARY, *keys.OP}


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), anchor
