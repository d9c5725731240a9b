"""Builds the projects of examples/ that docs/recipes.md shows."""

import pytest

from support.projects import load_library


def marks(name):
    """The `pytestmark` of an example's tests. One worker builds it and runs them."""
    return [pytest.mark.compiled, pytest.mark.xdist_group(name)]


def example(name):
    return load_library(name)
