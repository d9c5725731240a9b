"""What the tests share of the projects of examples/ that docs/recipes.md shows."""

import pytest


def marks(name):
    """The `pytestmark` of an example's tests. One worker builds it and runs them."""
    return [pytest.mark.compiled, pytest.mark.xdist_group(name)]
