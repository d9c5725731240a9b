"""The values, forms and refusals of the indexed reads and sums, and of bincount."""

import random

import pytest
import torch

import opforge_ops
from support import indexed_oracle as oracle
from support import strided
from support.indexed_oracle import (
    DTYPES,
    FLOATS,
    INDEX_DTYPES,
    INTEGERS,
    moved,
    whole_numbers,
)
from support.projects import assert_identical

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
every_sum = pytest.mark.parametrize("op", ["index_add", "scatter_add"])
TRIALS = 40


def random_shape(draw):
    shape = [draw.choice([0, 1, 1, 2, 2, 3, 3, 5]) for _ in range(draw.randint(0, 4))]
    if 0 < len(shape) < 4 and draw.random() < 0.4:
        shape[draw.randrange(len(shape))] = draw.choice([17, 33, 70])
    rank = max(len(shape), 1)
    return shape, draw.randrange(-rank, rank)


def laid_out(draw, tensor):
    if tensor.dim() == 0 or tensor.numel() == 0 or draw.random() < 0.4:
        return tensor
    return draw.choice(strided.LAYOUTS)(tensor)


def random_index(draw, shape, limit, device):
    index = torch.randint(max(limit, 1), tuple(shape), dtype=draw.choice(INDEX_DTYPES))
    return laid_out(draw, index.to(device))


def by_slices(draw, dtype, device):
    """The arguments of index_add."""
    shape, dim = random_shape(draw)
    limit = shape[dim] if shape else 1
    count = draw.choice([0, 1, 1, 4, 19]) * (limit > 0) if shape else 1
    is_0d = count == 1 and draw.random() < 0.5
    index = random_index(draw, [] if is_0d else [count], limit, device)
    x, source = (
        laid_out(draw, whole_numbers(sizes, dtype, device))
        for sizes in (shape, moved(shape, dim, count) if shape else ())
    )
    return x, dim, index, source


def by_elements(draw, dtype, device):
    """The arguments of scatter_add."""
    shape, dim = random_shape(draw)
    limit = shape[dim] if shape else 1
    part = [draw.choice([n, n, max(n - 1, 0)]) for n in shape]
    if shape:
        part[dim] = draw.choice([0, 1, 4, 4, 19]) * (limit > 0)
    x, source = (
        laid_out(draw, whole_numbers(sizes, dtype, device))
        for sizes in (shape, [n + draw.choice([0, 0, 2]) for n in part])
    )
    return x, dim, random_index(draw, part, limit, device), source


ARGUMENTS = {
    "index_add": by_slices,
    "scatter_add": by_elements,
    "index_select": lambda *given: by_slices(*given)[:3],
    "gather": lambda *given: by_elements(*given)[:3],
}


def trials(op, dtype, device):
    draw = random.Random(f"{op} {dtype}")
    return (ARGUMENTS[op](draw, dtype, device) for _ in range(TRIALS))


def assert_equal(actual, expected):
    """A sum's zero may have either sign."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def rows_into(op, x, index, source, **options):
    """Either op, along the first axis of vectors."""
    index = torch.as_tensor(index, device=x.device)
    return getattr(opforge_ops, op)(x, 0, index, source, **options)


@pytest.mark.parametrize(
    "name",
    [
        *(
            f"{op}.{form}"
            for op in (*ARGUMENTS, "bincount", "embedding")
            for form in ("default", "out")
        ),
        "index_add_.default",
        "scatter_add_.default",
    ],
)
def test_the_schemas_are_atens(name):
    def schema(namespace):
        op, overload = name.split(".")
        return str(getattr(getattr(namespace, op), overload)._schema).partition("::")[2]

    assert schema(torch.ops.opforge_ops) == schema(torch.ops.aten)


@every_dtype
@pytest.mark.parametrize("op", ARGUMENTS)
def test_any_shape_and_layout_agrees_with_plain_loops(device, op, dtype):
    function = getattr(opforge_ops, op)
    for arguments in trials(op, dtype, device):
        expected = getattr(oracle, op)(*arguments)
        assert_equal(function(*arguments), expected)
        out = strided.stepped(torch.zeros_like(expected))
        assert function(*arguments, out=out) is out
        assert_equal(out, expected)
        strided.assert_surroundings_untouched(out)


@every_sum
@every_dtype
def test_the_in_place_form_agrees_with_plain_loops(device, op, dtype):
    for x, *rest in trials(op, dtype, device):
        target = strided.cropped(x)
        assert getattr(opforge_ops, f"{op}_")(target, *rest) is target
        assert_equal(target, getattr(oracle, op)(x, *rest))
        strided.assert_surroundings_untouched(target)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("read", "add"), [("index_select", "index_add"), ("gather", "scatter_add")]
)
def test_each_backward_is_the_transpose_on_every_shape(device, read, add, dtype):
    for x, dim, index, source in trials(add, dtype, device):
        x, source = x.detach().requires_grad_(), source.detach().requires_grad_()
        picked = getattr(opforge_ops, read)(x, dim, index)
        upstream = whole_numbers(picked.shape, dtype, device)
        expected = getattr(oracle, add)(torch.zeros_like(x), dim, index, upstream)
        assert_equal(torch.autograd.grad(picked, x, upstream)[0], expected)

        upstream = whole_numbers(x.shape, dtype, device)
        total = getattr(opforge_ops, add)(x, dim, index, source)
        by_x, by_source = torch.autograd.grad(total, (x, source), upstream)
        part, expected = getattr(oracle, read)(upstream, dim, index), torch.zeros_like(
            source
        )
        expected[tuple(map(slice, part.shape))] = part
        assert_equal(by_x, upstream)
        assert_equal(by_source, expected)


def test_a_sparse_gradient_of_gather_has_the_dense_ones_values(device):
    for x, dim, index in trials("gather", torch.float64, device):
        x = x.detach().requires_grad_()
        upstream = whole_numbers(index.shape, device=device)
        opforge_ops.gather(x, dim, index, sparse_grad=True).backward(upstream)
        assert x.grad.is_sparse
        expected = oracle.scatter_add(torch.zeros_like(x), dim, index, upstream)
        assert_equal(x.grad.to_dense(), expected)


@pytest.mark.parametrize(
    ("dtype", "alpha"),
    [
        (torch.float32, -0.25),
        (torch.bfloat16, 3),
        (torch.float64, 2**-40),
        (torch.int8, -3),
        (torch.uint8, -3),
        (torch.int64, 2**53 + 1),
        (torch.bool, False),
        (torch.bool, True),
    ],
)
def test_alpha_scales_the_source(device, dtype, alpha):
    x, source = (whole_numbers((n, 9), dtype, device) for n in (3, 5))
    index = torch.tensor([2, 0, 2, 2, 0], device=device)
    actual = opforge_ops.index_add(x, 0, index, source, alpha=alpha)
    assert_equal(actual, oracle.index_add(x, 0, index, source, alpha))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8], ids=str)
@pytest.mark.parametrize("alpha", [0.5, 300])
def test_an_alpha_that_integers_cannot_hold_is_refused(device, dtype, alpha):
    x = torch.ones(1, dtype=dtype, device=device)
    with pytest.raises(RuntimeError, match=r"alpha.* does not fit"):
        rows_into("index_add", x, [0], x, alpha=alpha)


def test_a_0d_tensor_counts_as_a_vector_of_one(device):
    one, zero = torch.tensor(5.0, device=device), torch.tensor(0, device=device)
    for x, index in [(one, zero[None]), (one[None], zero), (one, zero.repeat(3))]:
        x, source = x.clone().requires_grad_(), one.repeat(index.shape).requires_grad_()
        count = index.numel()
        picked = opforge_ops.gather(x, -1, index)
        total = opforge_ops.scatter_add(x, -1, index, source)
        assert_equal(picked, source.detach())
        assert_equal(total, x.detach() * (1 + count))
        (picked.sum() + total.sum()).backward()
        assert_equal(x.grad, torch.full_like(x, count + 1))
        assert_equal(source.grad, torch.ones_like(source))


@pytest.mark.parametrize("op", ["index_select", "gather"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_reading_keeps_special_values(device, op, dtype):
    x = torch.tensor([-0.0, torch.nan, torch.inf, 1], dtype=dtype, device=device)
    index = torch.tensor([3, 2, 1, 0] * 9, device=device)
    assert_identical(getattr(opforge_ops, op)(x, 0, index), x.flip(0).repeat(9))


@every_sum
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_halves_are_summed_in_float32_and_rounded_once(device, op, dtype):
    ones, slot = torch.ones(4096, dtype=dtype, device=device), [0] * 4096
    assert rows_into(op, ones.new_zeros(1), slot, ones).item() == 4096
    assert rows_into(f"{op}_", ones.new_full([1], 4096), slot, ones).item() == 8192


@pytest.mark.parametrize("op", ARGUMENTS)
@pytest.mark.parametrize("index_dtype", INDEX_DTYPES, ids=str)
@pytest.mark.parametrize("bad", [3, -1, 2**31 - 1])
def test_a_bad_index_is_named_and_later_calls_work(device, op, index_dtype, bad):
    def call(*listed):
        x = torch.ones(3, device=device)
        index = torch.tensor(listed, dtype=index_dtype, device=device)
        source = [x[:2]] if op.endswith("add") else []
        result = getattr(opforge_ops, op)(x, 0, index, *source)
        opforge_ops.synchronize()
        return result.tolist()

    with pytest.raises(RuntimeError, match=f"{op}: index {bad} is out of range"):
        call(0, bad)
    assert call(0, 2) == ([2, 1, 2] if op.endswith("add") else [1, 1])


@every_sum
def test_an_index_is_not_cut_to_32_bits(device, op):
    x = torch.zeros(3, device=device)
    with pytest.raises(RuntimeError, match=f"index {2**32} is out of range"):
        rows_into(op, x, [2**32], x[:1] + 1)
        opforge_ops.synchronize()


@every_sum
def test_a_failed_call_on_the_cpu_changes_nothing(op):
    x = torch.zeros(3)
    with pytest.raises(RuntimeError, match="index 9"):
        rows_into(f"{op}_", x, [0, 9], torch.tensor([5.0, 6.0]))
    assert x.tolist() == [0, 0, 0]


@every_sum
def test_the_target_may_not_be_the_source(device, op):
    x = torch.ones(3, device=device)
    with pytest.raises(RuntimeError, match="single memory location"):
        rows_into(f"{op}_", x, [0, 1, 2], x)


def zeros(*shape, dtype=torch.int64):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("op", "arguments", "cause"),
    [
        ("index_select", (zeros(2), 1, zeros(1)), "Dimension out of range"),
        ("index_select", (zeros(2), 0, zeros(1, 1)), r"index must have shape \[E"),
        ("index_select", (zeros(2), 0, zeros(1).float()), "index of float32"),
        ("index_select", (zeros(0, 2), 0, zeros(1)), "index 0 is out of range"),
        ("index_add", (zeros(2), 0, zeros(2), zeros(3)), "source must have shape"),
        (
            "index_add",
            (zeros(2, 2), 0, zeros(1), zeros(1, 3)),
            "source must have shape",
        ),
        ("index_add", (zeros(2), 0, zeros(2), zeros(2).float()), "source of float32"),
        ("gather", (zeros(2, 2), 0, zeros(1, 3)), "no larger"),
        ("gather", (zeros(2, 2), 0, zeros(1)), "rank"),
        ("gather", (zeros(2), 1, zeros(0)), "dimension 1 is out of range"),
        ("scatter_add", (zeros(2, 2), 0, zeros(1, 3), zeros(1, 3)), "no larger"),
        ("scatter_add", (zeros(2), 0, zeros(3), zeros(2)), "src, and be no larger"),
        ("bincount", (zeros(2, 2),), "must be 1-D"),
        ("bincount", (zeros(2).float(),), "float32"),
        ("bincount", (zeros(2), zeros(3)), "weights must have shape"),
        ("bincount", (zeros(2), None, -1), "minlength must not be negative"),
        ("bincount", (torch.tensor([3, -2]),), "must not be negative.*-2"),
        ("bincount", (torch.tensor([2**63 - 1]),), "too many bins"),
    ],
)
def test_bad_arguments_are_refused_by_their_cause(device, op, arguments, cause):
    arguments = [a.to(device) if torch.is_tensor(a) else a for a in arguments]
    with pytest.raises((RuntimeError, IndexError), match=cause):
        getattr(opforge_ops, op)(*arguments)
        opforge_ops.synchronize()


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.parametrize("weight_dtype", [None, *DTYPES], ids=str)
def test_bincount_agrees_with_a_plain_loop(device, dtype, weight_dtype):
    draw = random.Random(0)
    result_dtype = {None: torch.int64, torch.float32: torch.float32}
    for count, top in [(0, 1), (1, 1), (7, 128), (300, 5), (300, 128)]:
        values = laid_out(draw, torch.randint(top, (count,), dtype=dtype).to(device))
        weights = weight_dtype and whole_numbers([count], weight_dtype, device)
        for minlength in (0, 3, 200):
            counts = opforge_ops.bincount(values, weights, minlength)
            assert counts.tolist() == oracle.bincount(values, weights, minlength)
            assert counts.dtype == result_dtype.get(weight_dtype, torch.float64)


def test_bincount_has_room_for_a_dtypes_largest_value(device):
    counts = opforge_ops.bincount(torch.tensor([255], dtype=torch.uint8, device=device))
    assert counts.tolist() == [0] * 255 + [1]


def test_bincount_resizes_out(device):
    values, out = torch.tensor([2, 0, 2], device=device), zeros(0).to(device)
    assert opforge_ops.bincount(values, out=out) is out
    assert out.tolist() == [1, 0, 2]


def test_weighted_bincount_works_in_deterministic_mode(device):
    values = torch.tensor([2, 0, 2], device=device)
    torch.use_deterministic_algorithms(True)
    try:
        assert opforge_ops.bincount(values, values + 0.5).tolist() == [0.5, 0, 5]
    finally:
        torch.use_deterministic_algorithms(False)
