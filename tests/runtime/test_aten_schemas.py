"""Ops under ATen's and vLLM's kinds of schema give what torch does."""

from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from opforge import project
from opforge.frontend.composite import aten_table
from opforge.frontend.composite.records import Owner
from opforge.testing.checks import registry
from opforge.testing.op_under_test import ops_under_test
from opforge.testing.outcomes import Inapplicable
from support import torch_calls
from support.projects import BUILT, FIXTURES, load_library, write_project
from support.tensor_cases import SCHEMA

FOLDER = BUILT / "aten"


def in_place_bodies():
    """The samples of each method that has an in-place form, made on a clone."""
    for case in torch_calls.CASES:
        name, (first, *others) = case.record.name, case.given.items()
        is_method = Owner.TENSOR in torch_calls.owners(case.record)
        if is_method and f"{name}_" in aten_table.FUNCTIONS:
            given = ", ".join(f"{word}={value}" for word, value in others)
            yield f"t = ({first[1]}).clone(); t.{name}_({given}); return [t]"


BODIES = [
    *in_place_bodies(),
    "t = torch.empty(3, 4, dtype=x.dtype, device=x.device); return [t.copy_(y).t_()]",
    "return [x.new_empty(2, pin_memory=False).fill_(f), x.clone().fill_(y.sum())]",
    "return [x.clone().resize_(2, 3), x.clone().resize_as_(index).zero_()]",
    "return [x.put(index[:2], y[0, :2]), x.take(index)]",
    "return [x.clone().index_put_([index], y, True)]",
    "return [x.new_full([], n) for n in [*x.T.stride(), x.stride(0), "
    "x.element_size()]]",
    "t = cube[None].contiguous(memory_format=torch.channels_last); "
    "is_last = t.is_contiguous(memory_format=torch.channels_last); "
    "return [x * is_last, x * t.is_contiguous()]",
    "return [x.to(torch.float32, copy=True), x.to(x.device, None, False, True)]",
    "t = torch.ones_like(x.T, memory_format=torch.contiguous_format); "
    "return [t.view(-1)]",
    "t = cube.clone(); t[index[1], ..., index[:2]] = y[0, :2]; return [t]",
    "t = x.clone(); t[1] = y[None, 0]; t[2, 1:] = k; t[index] += 1; return [t]",
]


@pytest.fixture(scope="module")
def lib():
    lines = [f"- func: calls{SCHEMA}", "  composite: |"]
    lines += [f"    if case == {at}: {body}" for at, body in enumerate(BODIES)]
    ops, derivatives = (
        (FIXTURES / "aten" / name).read_text()
        for name in ("ops.yaml", "derivatives.yaml")
    )
    ops += "\n".join(["", *lines, "    return []"])
    return load_library(write_project(FOLDER, ops, derivatives))


def randn(device, *shape):
    return torch.randn(shape, dtype=torch.float64, device=device)


def test_the_calls_that_write_are_torchs(lib, device):
    values, compared = torch_calls.arguments(device, 3), 0
    for at, body in enumerate(BODIES):
        try:
            expected = torch_calls.in_python(body, values)
        except RuntimeError:
            with pytest.raises(RuntimeError):
                lib.calls(case=at, **values)
            continue
        assert_close(lib.calls(case=at, **values), expected, equal_nan=True, msg=body)
        compared += 1
    assert compared > 0.9 * len(BODIES) > 100


def test_a_reduction_has_atens_values(lib, device):
    x, y = randn(device, 2, 5)
    assert_close(lib.mse_loss(x, y), F.mse_loss(x, y))
    for code, word in enumerate(["none", "mean", "sum"]):
        assert_close(lib.mse_loss(x, y, code), F.mse_loss(x, y, reduction=word))


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float64])
def test_a_scalar_type_is_a_kernels_result_dtype(lib, device, dtype):
    x = torch.randn(3, 5, device=device, requires_grad=True)
    ours, theirs = lib.cumsum(x, 1, dtype=dtype), x.double().cumsum(1)
    assert_close(ours, theirs.to(dtype or x.dtype))
    seed = torch.randn_like(ours)
    assert_close(*(torch.autograd.grad(y, x, seed.to(y)) for y in (ours, theirs)))


def test_a_scalar_type_without_a_kernel_is_named(lib, device):
    with pytest.raises(RuntimeError, match="'bfloat16', 'float64', not 'int8'"):
        lib.cumsum(torch.ones(2, device=device), 0, dtype=torch.int8)


def test_arguments_may_have_the_names_of_keywords_and_built_ins(lib, device):
    x = randn(device, 9)
    assert_close(lib.rescale(x), x.float().clamp(max=1).double(), rtol=0, atol=0)
    found = lib.rescale(x, from_=2, max=0.5, dtype=torch.float64, device="cpu")
    assert_close(found, x.clamp(max=0.5) - 2, rtol=0, atol=0)


def test_a_kernel_gives_none_for_a_result_that_it_does_not_declare(lib, device):
    x, bias = (randn(device, 4).requires_grad_() for _ in range(2))
    assert_close(lib.shifted(x), (x**2, None))
    assert_close(lib.shifted(x, bias), (x**2, x * bias))
    for function, given in [(lambda x: lib.shifted(x)[0], x), (lib.shifted, (x, bias))]:
        assert torch.autograd.gradcheck(function, given, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(function, given, check_fwd_over_rev=True)
    for batch in (randn(device, 2, 4), randn(device, 0, 4)):
        assert_close(torch.vmap(lambda x: lib.shifted(x)[0])(batch), batch**2)


def test_an_out_overload_is_resized_and_returned(lib, device):
    x, out = randn(device, 3, 4), randn(device, 0)
    assert lib.sum(x, 1, out=out) is out
    assert_close(out, x.sum(1))
    assert_close(lib.sum(x, dtype=torch.float32), x.sum(dtype=torch.float32))
    indices = out.long()
    found = lib.extremes(x, 0, values=out, indices=indices)
    assert found[0] is out and found[1] is indices
    assert_close(found, tuple(x.max(0)))
    with pytest.raises(RuntimeError, match="can't be cast"):
        lib.sum(x, 1, out=indices)


def test_a_factory_takes_no_tensor(lib, device):
    assert_close(lib.full([2, 3], 7), torch.full([2, 3], 7))
    options = {"dtype": torch.float16, "device": device, "layout": torch.strided}
    assert_close(lib.full([2], 1.5, **options), torch.full([2], 1.5, **options))
    with pytest.raises(RuntimeError, match="must be strided"):
        lib.full([2], 1, layout=torch.sparse_coo)


def test_a_memory_format_is_passed_on(lib, device):
    x = lib.relaid(randn(device, 2, 3, 4, 5), memory_format=torch.channels_last)
    assert x.stride() == (60, 1, 15, 3)
    assert lib.relaid(x, generator=torch.Generator()).is_contiguous()


def test_a_composite_returns_numbers_and_none(lib, device):
    x, y = (randn(device, 2, 3).requires_grad_() for _ in range(2))
    doubled, *rest = lib.describe(x)
    assert rest == [6, [2, 3], torch.float64, None]
    assert_close(torch.autograd.grad(doubled.sum(), x)[0], torch.full_like(x, 2))
    tensors = lambda x, y: lib.describe(x, y)[::4]  # noqa: E731
    assert torch.autograd.gradcheck(tensors, (x, y), check_forward_ad=True)
    assert lib.equal(x, x.clone()) is True and lib.equal(x, y) is False
    assert lib.rank(x) == 2 and lib.assert_matrix(x) is None
    with pytest.raises(RuntimeError, match="expected a matrix"):
        lib.assert_matrix(x[0])


def test_a_list_of_indices_has_gaps_and_is_saved(lib, device):
    x, values = randn(device, 3, 4).requires_grad_(), randn(device, 3, 2)
    index = torch.tensor([3, 1], device=device)
    put = lambda x, values: lib.index_put(x, [None, index], values)  # noqa: E731
    assert_close(put(x, values), x.index_copy(1, index, values))
    given = x, values.requires_grad_()
    assert torch.autograd.gradcheck(put, given, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(put, given)
    assert_close(torch.vmap(put)(x[None], values[None])[0], put(x, values))
    result = put(x, values)
    index[0] = 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_autograd_follows_the_writes_of_a_composite(lib, device):
    index = torch.tensor([1, 4, 1], device=device)
    given = randn(device, 3, 2).requires_grad_(), randn(device, 3).requires_grad_()
    put = lambda x, source: lib.put_(x.clone(), index, source, True)  # noqa: E731
    assert_close(put(*given), given[0].put(index, given[1], True))
    assert torch.autograd.gradcheck(put, given, check_forward_ad=True)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_replacement_that_fails_after_its_write_does_not_write_twice(lib, mode):
    with mode(), lib.override():
        x, one, index = torch.zeros(()), torch.ones(1), torch.tensor([0])
        assert torch.zeros(2).put_(index, one, True).tolist() == [1, 0]
        if mode is torch.inference_mode:
            x.put_(index, one, True)
        else:
            with pytest.raises(RuntimeError, match="expected an axis"):
                x.put_(index, one, True)
    assert x == 1


def edited(x, more, y):
    before = x.sum(0)
    x[0] = y
    x[1, ::2] *= 3
    x[x < 0] = 0.5
    x[2] /= 2
    if more is not None:
        more.copy_(2 * more * (1 + x[0]))
    return before + x[0] ** 2


def test_a_composite_writes_as_python_does(lib, device):
    for function in (lib.edit, torch.func.functionalize(lib.edit)):
        ours = [randn(device, 3, 5), randn(device, 3, 5), randn(device, 5)]
        theirs = [each.clone() for each in ours]
        assert_close([function(*ours), *ours], [edited(*theirs), *theirs])
    xs = [
        torch.zeros(2, device=device),
        torch.zeros(1, dtype=torch.int64, device=device),
    ]
    lib.add_each_(xs, [0.5, 2])
    assert [x.tolist() for x in xs] == [[0.5, 0.5], [2]] and xs[0]._version == 1


def test_they_compile_whole(lib, device):
    def model(x, y, out):
        total = lib.edit(x, None, y) + lib.full([5], 2, device=x.device)
        squares, products = lib.shifted(total)
        assert products is None
        lib.sum(x, [0], out=out)
        sums = lib.cumsum(squares.float(), 0, dtype=torch.float64)
        return lib.index_put(x, [None, x.new_ones(1).long()], sums.sum())

    ours = [randn(device, 3, 5), randn(device, 5), randn(device, 5)]
    theirs = [each.clone() for each in ours]
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_close([compiled(*ours), *ours], [model(*theirs), *theirs])


def test_a_number_is_returned_across_a_graph_break(lib, device):
    def model(x):
        doubled, count, sizes, dtype, _ = lib.describe(x)
        return (doubled * count * sizes[0] * lib.rank(x)).float().to(dtype)

    compiled = torch.compile(model, backend="aot_eager")
    for x in (randn(device, 2, 3), randn(device, 4, 5)):
        assert_close(compiled(x), model(x))


def test_opforge_test_finds_samples_and_passes(lib):
    subjects = ops_under_test(*project.check(FOLDER))
    cases = registry.cases((s for s in subjects if s.op.name != "calls"), ["cpu"])
    tested = set()
    for case in cases:
        if case.typing is case.typing.subject.typings[0]:
            with suppress(Inapplicable):  # An op that calls `empty_like` may vary.
                case.run()
                tested.add(case.typing.subject.op.name)
    assert len(tested) == len(subjects) - 1
