"""Any CUDA grid covers its work exactly once. The arithmetic needs no GPU."""

import ctypes
import math
import subprocess
from pathlib import Path

import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from opforge.templates.runtime import toolchain

from support.projects import ROOT

ROWS, SCALAR = -2, -1
LANES = 8
MAX_BLOCKS = 2**31 - 1

grids = st.sampled_from([1, 2, 3, 65_535, MAX_BLOCKS])
lengths = st.one_of(st.integers(1, 40), st.sampled_from([255, 256, 257, 1025]))
orders = st.permutations(range(3))


@pytest.fixture(scope="module")
def launcher(tmp_path_factory):
    runtime = ROOT / "templates" / "runtime"
    sources = [*runtime.glob("core/*.cpp"), *runtime.glob("cuda/*.cpp")]
    built = tmp_path_factory.mktemp("launcher") / "launcher.so"
    unit = "".join(f'#include "{file}"\n' for file in sources)
    flags = ["-std=c++20", "-O1", "-fwrapv", "-shared", "-fPIC", f"-I{runtime.parent}"]
    harness = Path(__file__).with_name("launcher.cpp")
    command = [*toolchain.compiler(), *flags, harness, "-xc++", "-", "-o", built]
    subprocess.run(command, input=unit, text=True, check=True)
    library = ctypes.CDLL(str(built))
    library.stage_misses.restype = library.quotient.restype = ctypes.c_int64
    return library


def array(values):
    return (ctypes.c_int64 * len(values))(*values)


def dense_strides(sizes, order):
    """`order` lists the axes from the innermost."""
    return [
        math.prod(sizes[inner] for inner in order[: order.index(axis)])
        for axis in range(len(sizes))
    ]


@settings(max_examples=300)
@given(
    st.tuples(lengths, lengths, lengths),
    orders,
    st.sampled_from([ROWS, SCALAR, 0, 1, 2]),
    st.integers(1, 3000),
    st.booleans(),
    grids,
)
@example((70_000, 1, 1), [2, 1, 0], ROWS, 9, True, 65_535)
@example((1, 70_001, 3), [2, 1, 0], 1, 1, False, 3)
@example((1, 1, 2**22), [2, 1, 0], 2, 1, True, 1)
def test_a_stage_visits_each_element_once(
    launcher, extents, order, version, row, is_aligned, blocks
):
    row = row if version == ROWS else 1
    assume(math.prod(extents) * row <= 2**22)
    strides = array(dense_strides(extents, order))
    given_row, limit = ctypes.c_int64(row), ctypes.c_int64(blocks)
    assert (
        launcher.stage_misses(
            array(extents), strides, given_row, is_aligned, version, limit
        )
        == 0
    )


@given(st.tuples(*[st.integers(1, 2**20)] * 3), orders)
@example((2**16, 2**15, 8), [2, 1, 0])
@example((2**16, 2**15 - 1, 8), [2, 1, 0])
def test_a_huge_stage_reaches_its_last_point(launcher, extents, order):
    out = array([0] * 6)
    launcher.stage_launch(array(extents), array(dense_strides(extents, order)), out)
    version, blocks, points, *last = out
    sizes = [*extents[:2], extents[2] if version == SCALAR else -(-extents[2] // LANES)]
    assert points == math.prod(sizes)
    assert version == SCALAR or points < 2**31
    assert 1 <= blocks <= MAX_BLOCKS
    assert last == [size - 1 for size in sizes]


@settings(max_examples=1000)
@given(st.integers(0, 2**31 - 1), st.integers(1, 2**31 - 1), st.integers(-1, 1))
@example(2**31 - 1, 1, 0)
@example(2**31 - 1, 2**30 + 1, -1)
def test_narrow_division_is_exact_beside_every_multiple(launcher, near, by, offset):
    number = min(max(near - near % by + offset, 0), 2**31 - 1)
    assert launcher.quotient(ctypes.c_int64(number), ctypes.c_int64(by)) == number // by


@settings(max_examples=200)
@given(st.data(), grids, st.booleans())
def test_a_pointwise_launch_pairs_each_element_once(launcher, data, blocks, is_narrow):
    sizes = data.draw(
        st.lists(lengths, min_size=1, max_size=3)
        | st.lists(st.integers(2, 3), min_size=9, max_size=11)
    )
    assume(math.prod(sizes) <= 2**20)
    axes = st.permutations(range(len(sizes)))
    gaps = [size + data.draw(st.integers(0, 1)) for size in sizes]
    read, written = (dense_strides(s, data.draw(axes)) for s in (gaps, sizes))
    sources = torch.zeros(math.prod(sizes), dtype=torch.int64)
    launcher.copy_sources(
        len(sizes),
        *map(array, (sizes, read, written)),
        ctypes.c_int64(blocks),
        is_narrow,
        ctypes.c_void_p(sources.data_ptr()),
    )
    offsets = torch.arange(math.prod(gaps)).as_strided(sizes, read)
    assert torch.equal(sources.as_strided(sizes, written), offsets + 1)
