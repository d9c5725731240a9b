"""torch's functions, the 8-bit floats, u32 and bitcast, compiled."""

import math

import pytest
import torch

from opforge import project
from opforge.testing.checks import registry
from opforge.testing.op_under_test import ops_under_test
from support.projects import BUILT, assert_identical, load_library
from support.torch_maths import RECORDS, float8_probes, in_torch, operands, to_float8

CASES = [*RECORDS[:-2], "silu(a)", "softplus(a)", "gelu(a)", "digamma(a)"]
CASES += RECORDS[-2:]
FLOAT8S = [torch.float8_e4m3fn, torch.float8_e5m2]


@pytest.fixture(scope="module")
def ops():
    return load_library("numbers")


def every_value(dtype):
    return torch.arange(256).byte().view(dtype)


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_are_torchs(ops, device, case):
    a, b = operands(case, torch.float32, 500)
    wide, x = a.double().requires_grad_(), a.clone().to(device).requires_grad_()
    expected = in_torch(case, wide, b.double())
    actual = ops.maths(CASES.index(case), x, b.to(device))
    kept = (a != math.inf) | ("gelu" not in case)
    atol = 1e-37 if case in RECORDS[:-1] else 4e-6
    close = {"atol": atol, "equal_nan": True}
    torch.testing.assert_close(
        actual.cpu()[kept], expected.float()[kept], rtol=2e-6, **close
    )
    [wanted] = torch.autograd.grad(expected.sum(), wide)
    kept = expected.float().isfinite() & wanted.float().isfinite() & (a.abs() < 1e9)
    for create_graph in (False, True):
        [found] = torch.autograd.grad(
            actual.sum(), x, create_graph=create_graph, retain_graph=True
        )
        torch.testing.assert_close(
            found.cpu()[kept], wanted.float()[kept], rtol=3e-5, **close
        )


def test_stores_round_as_torch_does(ops, device):
    x = float8_probes()
    a, b, bits, half = (y.cpu() for y in ops.narrow(x.to(device)))
    for actual in (a, b):
        assert_identical(actual.float(), to_float8(x, actual.dtype).float())
    assert torch.equal(bits.view(torch.int32), x.view(torch.int32))
    assert_identical(half.view(torch.float16), x.half())


@pytest.mark.parametrize("dtype", FLOAT8S, ids=str)
def test_every_value_loads_and_is_copied(ops, device, dtype):
    table = every_value(dtype).view(8, 32)
    ids = torch.tensor([7, 0, 3, 1, 2, 6, 5, 4])
    for columns in (slice(None), slice(1, None, 3)):
        given = table.to(device)[:, columns], ids.to(torch.uint32).to(device)
        wide, same = ops.lookup(*given)
        assert_identical(wide.cpu(), table.float()[ids][:, columns])
        assert_identical(same.cpu().float(), table.float()[:, columns])


@pytest.mark.parametrize("dtype", FLOAT8S, ids=str)
@pytest.mark.parametrize(("scale", "shift"), [(1, -0.0), (1.5, 0.25), (-0.375, -0.0)])
def test_a_pointwise_op_rounds_once(ops, device, dtype, scale, shift):
    x = every_value(dtype)
    for part in (slice(None), slice(3, 200), slice(1, None, 2)):
        actual = ops.affine(x.to(device)[part], scale, shift).cpu()
        expected = to_float8(x.float()[part] * scale + shift, dtype)
        assert actual.dtype == dtype
        assert_identical(actual.float(), expected.float())


def test_a_cast_passes_derivatives_on_unrounded(ops, device):
    x = torch.linspace(-600, 600, 77, device=device, requires_grad=True)
    plain = x.detach().cpu()
    rounded = to_float8(plain, torch.float8_e4m3fn).float()
    y = ops.fake_quantize(x)
    rest = plain.clamp_min(0).trunc(), plain.view(torch.int32) & 1
    assert_identical(y.detach().cpu(), plain * rounded + rest[0] + rest[1])
    [slope] = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert_identical(slope.detach().cpu(), plain + rounded)
    [curvature] = torch.autograd.grad(0.3 * slope.sum(), x)
    torch.testing.assert_close(curvature.cpu(), torch.full_like(plain, 0.6))


def test_u32_wraps_and_has_no_sign(ops, device):
    x = torch.randint(2**32, (999,))
    y = torch.randint(2**32, (999,)) >> torch.randint(33, (999,))
    given = [each.to(torch.uint32).to(device) for each in (x, y)]
    mixed = (x * 2654435761 & 0xFFFFFFFF) ^ x >> 15
    expected = (mixed // y.clamp_min(1) + (x > y)) & 0xFFFFFFFF
    assert torch.equal(ops.scramble(*given).cpu().long(), expected)
    ids = torch.randint(300, (999,))
    expected = torch.zeros(300, dtype=torch.long).scatter_reduce(0, ids, x, "amax")
    assert torch.equal(
        ops.highest(given[0], ids.to(device), 300).cpu().long(), expected
    )


@pytest.mark.parametrize("shape", [(5, 1024), (33, 77), (1, 1)])
def test_quantizing_each_token(ops, device, shape):
    x = (torch.randn(shape) * torch.rand(shape[0], 1) * 50).bfloat16()
    q, scale = (y.cpu() for y in ops.quantize(x.to(device)))
    step = x.float().abs().amax(1) / 448
    assert_identical(scale, step)
    assert_identical(q.float(), to_float8(x / step[:, None], q.dtype).float())


@pytest.mark.parametrize("name", ["affine", "scramble", "lookup"])
def test_the_tester_takes_these_dtypes(ops, name):
    library, checked = project.check(BUILT / "numbers")
    subjects = [s for s in ops_under_test(library, checked) if s.op.name == name]
    checks = ("values", "opcheck", "repeatable")
    cases = [c for c in registry.cases(subjects, ["cpu"]) if c.check in checks]
    assert len(cases) >= 3
    for case in cases:
        case.run()
