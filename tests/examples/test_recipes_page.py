"""docs/recipes.md shows the examples as they are."""

import re

from support.projects import ROOT

# A link to a file of an example, and then its listing.
LISTING = r"\]\(\.\./(examples/\w+/\w+\.yaml)\):\n\n```yaml\n(.*?)^```"
PAGE = (ROOT / "docs/recipes.md").read_text()
SHOWN = dict(re.findall(LISTING, PAGE, re.S | re.M))


def test_each_listing_is_its_file():
    assert len(SHOWN) == PAGE.count("```yaml")
    assert {path: (ROOT / path).read_text() for path in SHOWN} == SHOWN


def test_each_example_is_shown_and_tested():
    names = {ops.parent.name for ops in ROOT.glob("examples/*/ops.yaml")} - {"real_ops"}
    assert {path.split("/")[1] for path in SHOWN} == names
    assert all((ROOT / f"tests/examples/test_{name}.py").exists() for name in names)
