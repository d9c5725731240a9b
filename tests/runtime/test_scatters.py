"""Accumulations through index tensors are right, reproducible and safe."""

import math
from pathlib import Path

import pytest
import torch

from support.projects import assert_identical
from support.scatter_cases import SPREADS, TYPED, case, indices, moved, values

# Cells, terms and row length: few cells, few terms, long runs and odd rows.
SIZES = [(3, 700, 1), (40_000, 90, 2), (5000, 40_000, 1), (70, 3000, 67), (1, 1, 1)]


def results_of(library, op, arguments):
    results = getattr(library, op)(*arguments)
    library.synchronize()
    return results if isinstance(results, tuple) else (results,)


def noisy(arguments):
    return [
        (
            torch.randn(a.shape).to(a.dtype)
            if getattr(a, "is_floating_point", bool)()
            else a
        )
        for a in arguments
    ]


@pytest.mark.parametrize("terms", [4095, 4096, 4097])
@pytest.mark.parametrize("cells", [4096, 9000])
def test_sums_around_the_most_keys_that_are_counted(scatters, cuda, cells, terms):
    for spread in SPREADS:
        # Narrower rows would be added in turn.
        op, arguments, [right] = case("rows", "float32", (cells, terms, 65), spread)
        [result] = results_of(scatters, op, moved(arguments, cuda))
        assert torch.equal(result.cpu(), right.float()), spread


@pytest.mark.parametrize("sizes", [*SIZES, (4, 0, 3), (4, 5, 0)], ids=str)
@pytest.mark.parametrize(("name", "dtype"), TYPED)
def test_exact_sums_are_rounded_once(scatters, device, name, dtype, sizes):
    for spread in SPREADS:
        op, arguments, expected = case(name, dtype, sizes, spread)
        results = results_of(scatters, op, moved(arguments, device))
        for result, right in zip(results, expected, strict=True):
            assert torch.equal(result.cpu(), right.to(result.dtype)), spread


@pytest.mark.parametrize(
    "name", ["rows", "cells", "expanded", "edges", "bags", "strokes"]
)
@pytest.mark.parametrize(
    "sizes", [(5, 9000, 24), (700, 3000, 100), (9, 200, 1100)], ids=str
)
def test_the_bits_do_not_depend_on_the_threads(scatters, set_threads, name, sizes):
    op, arguments, _ = case(name, "float32", sizes, "skewed")
    arguments, runs = noisy(arguments), []
    for threads in (1, 2, 3, 7):
        set_threads(threads)
        runs.append(results_of(scatters, op, arguments))
    assert all(all(map(torch.equal, run, runs[0])) for run in runs)


@pytest.mark.parametrize("sizes", [(5, 200_000, 1), (5000, 50_000, 24)], ids=str)
def test_only_atomics_vary_between_runs(scatters, cuda, monkeypatch, sizes):
    def outcomes(name):
        op, arguments, _ = case(name, "float32", sizes, "skewed")
        arguments, seen = moved(noisy(arguments), cuda), set()
        for run in range(20):
            monkeypatch.setenv("OPFORGE_CUDA_MAX_BLOCKS", str(7 << run))
            seen.add(tuple(results_of(scatters, op, arguments)[0].flatten().tolist()))
        return len(seen)

    for name in ("rows", "cells", "expanded", "edges", "bags", "strokes"):
        assert outcomes(name) == 1, name
    assert outcomes("quick_rows") > 1
    torch.use_deterministic_algorithms(True)
    try:
        assert outcomes("quick_rows") == 1
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("name", "which", "verdict"),
    [
        ("rows", "forward", "reproducible"),
        ("quick_rows", "forward", "varies with the atomics of quick_rows"),
        ("doubled_quickly", "forward", "varies with the atomics of quick_rows"),
        ("pick", "backward", "varies with the atomics of quick_rows"),
    ],
)
def test_the_tag_and_the_docs_tell_one_story(scatters, name, which, verdict):
    assert scatters.DETERMINISM[name]["cuda"][which] == verdict
    assert scatters.DETERMINISM[name]["cpu"][which] == "reproducible"
    assert verdict in " ".join(getattr(scatters, name).__doc__.split())
    page = Path(scatters.__file__).with_name("REFERENCE.md").read_text()
    rows = [row for row in page.splitlines() if row.startswith(f"| [`{name}`]")]
    assert f"| {verdict} |" in rows[-1] and "cuda" in rows[-1]
    tags = getattr(torch.ops.scatters, name).default.tags
    varies = which == "forward" and verdict != "reproducible"
    assert (torch.Tag.nondeterministic_bitwise in tags) == varies


@pytest.mark.parametrize(
    "name", ["rows", "cells", "extremes", "edges", "bags", "strokes"]
)
@pytest.mark.parametrize("cells", [5, 9000])
def test_a_graph_replays_with_other_indices(scatters, cuda, name, cells):
    dtype = "float64" if name == "extremes" else "float32"
    op, first, _ = case(name, dtype, (cells, 3000, 4), "skewed")
    _, second, expected = case(name, dtype, (cells, 3000, 4), "even")
    held, graph = moved(first, cuda), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = getattr(scatters, op)(*held)
    for old, new in zip(held, second, strict=True):
        if isinstance(old, torch.Tensor):
            old.copy_(new)
    graph.replay()
    result = results[0] if isinstance(results, tuple) else results
    assert torch.equal(result.cpu(), expected[0].to(result.dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sums_at_computed_addresses_keep_their_range(scatters, device, dtype):
    inf, info = math.inf, torch.finfo(dtype)
    terms = [
        *([inf, 1, inf], [-inf, 1, 2], [inf, -inf, 1], [math.nan, inf, 1]),
        *([info.tiny / 8] * 3, [info.max / 4] * 3, [info.max] * 3),
        *([1, info.eps, info.eps], [1e-20, 3e-20, -2e-20], [0, 0, 0]),
    ]
    source = torch.tensor(terms, dtype=dtype).t()
    first = torch.zeros(3, dtype=torch.int64)
    arguments = torch.zeros(len(terms), 1, dtype=dtype), first, first + 1, source
    [result] = results_of(scatters, "strokes", moved(arguments, device))
    right = source[0] + source[1] + source[2]
    torch.testing.assert_close(
        result.cpu()[:, 0], right, rtol=2 * info.eps, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("cells", [4, 20_000])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_a_nan_wins_wherever_it_comes(scatters, device, dtype, cells):
    start = torch.zeros(cells, dtype=dtype)
    start[3] = -math.nan
    index = torch.tensor([0, 0, 1, 1, 2, 2, 3, 3])
    source = torch.tensor(
        [math.nan, 1, -1, -math.nan, -3, math.inf, 5, -5], dtype=dtype
    )
    most, least = results_of(
        scatters, "extremes", moved((start, index, source), device)
    )
    nan = math.nan
    assert_identical(most[:4].cpu(), source.new_tensor([nan, nan, math.inf, nan]))
    assert_identical(least[:4].cpu(), source.new_tensor([nan, nan, -3, nan]))


@pytest.mark.parametrize("cells", [4, 20_000])
def test_a_cell_with_no_term_keeps_its_bits(scatters, device, cells):
    start = torch.full((cells, 2), -0.0, device=device)
    index = torch.ones(1, dtype=torch.int64, device=device)
    result = scatters.rows(start, 0, index, start[:1] + 1)
    assert result.signbit().sum() == 2 * (cells - 1)


@pytest.mark.parametrize("cells", [3, 20_000])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64])
@pytest.mark.parametrize("bad", [-1, 20_000, 2**32 + 1, -(2**63)])
def test_a_bad_index_is_named_and_loses_nothing(scatters, device, cells, dtype, bad):
    start, source = values(dtype, cells, 40), values(dtype, 100, 40)
    index = indices("even", cells, 100)
    skipping = start.double().index_add(0, index[:-1], source[:-1].double()).to(dtype)
    index[-1] = bad
    target, index, source = moved((start.clone(), index, source), device)
    with pytest.raises(RuntimeError, match=f"index {bad} is out of range for result"):
        scatters.rows_(target, 0, index, source)
        scatters.synchronize()
    assert torch.equal(target.cpu(), start if device == "cpu" else skipping)


def test_in_place_touches_only_the_rows_named(scatters, device):
    base = values(torch.float32, 50, 2, 9).to(device)
    index, source = torch.tensor([7, 3, 7], device=device), base[:3, 1].clone()
    expected = base.clone()
    expected[:, 0] = base[:, 0].index_add(0, index, source)
    scatters.rows_(base[:, 0], 0, index, source)
    assert torch.equal(base, expected)


@pytest.mark.parametrize("end", [-5, 12, 2**62])
def test_a_segment_past_the_items_is_an_error(scatters, device, end):
    offsets = torch.tensor(sorted([0, 4, end]))
    index = torch.zeros(11, dtype=torch.int64)
    arguments = torch.zeros(9000, 2), index, offsets, torch.ones(2, 2)
    with pytest.raises(RuntimeError, match="is out of range for"):
        results_of(scatters, "bags", moved(arguments, device))
