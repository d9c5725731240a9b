"""Compiled kernels give what the interpreter does.

Lanes, masks and narrow indices exist only in compiled code. Compiling this many kernels
takes a quarter of an hour on two cores, so it runs only on request: set
OPFORGE_TEST_KERNELS to the number of random ones to try.
"""

import contextlib
import importlib
import os
import random
import re
import sys

import pytest
import torch
import yaml

from opforge import compiling, project
from opforge.spec.diagnostics import UserError
from support.everyday_cases import CALLS
from support.kernels import (
    FAILED,
    as_arrays,
    meaning,
    planned,
    random_kernel,
    variant_for,
)
from support.projects import BUILT, FIXTURES, write_project

SEEDS = range(int(os.environ.get("OPFORGE_TEST_KERNELS", 0)))

pytestmark = [
    pytest.mark.skipif(not SEEDS, reason="OPFORGE_TEST_KERNELS is not set"),
    pytest.mark.xdist_group("meaning"),
]

SIZES = [(2, 3, 37), (3, 19, 2), (1, 1, 1), (0, 2, 3), (2, 0, 3), (2, 3, 0), (1, 2, 70)]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The library of the everyday and the random kernels, and each one as IR."""
    ops = yaml.safe_load((FIXTURES / "everyday/ops.yaml").read_text())
    for seed in SEEDS:
        with contextlib.suppress(UserError):
            planned(tmp_path_factory.mktemp("random"), text := random_kernel(seed))
            [op] = yaml.safe_load(text)["ops"]
            ops["ops"].append(op | {"func": f"random_{seed}{op['func'][1:]}"})
    entries = [
        {"name": op["func"].partition("(")[0]}
        | dict.fromkeys(
            re.findall(r"Tensor\?? (\w+)", op["func"].partition("->")[0]),
            "non_differentiable",
        )
        for op in ops["ops"]
    ]
    texts = (yaml.dump(part, sort_keys=False) for part in (ops, entries))
    folder = write_project(BUILT / "everyday", *texts)
    package, changes = project.generate(folder)
    changes.apply()
    with compiling.compiler() as compile_package:
        compile_package(package)
    sys.path.insert(0, str(package.parent))
    kernels = {op.kernel.op.name: op.kernel for op in project.check(folder)[1]}
    return importlib.import_module(package.name), kernels


def reversed_in_memory(tensor):
    axes = tuple(reversed(range(tensor.dim())))
    return tensor.permute(axes).contiguous().permute(axes)


def agrees(library, kernel, arguments, device):
    """Asserts so in two layouts. Returns whether the interpreter gave values."""
    expected = meaning(
        variant_for(kernel, arguments).program, as_arrays(arguments), 50_000
    )
    if expected is None:
        return False
    schema = kernel.op.schema
    for arrange in (torch.clone, reversed_in_memory):
        given = {
            parameter.name: arrange(x).to(device) if torch.is_tensor(x) else x
            for parameter, x in zip(schema.arguments, arguments, strict=False)
        }
        errors = pytest.raises((RuntimeError, IndexError), match=schema.name)
        with errors if expected == FAILED else contextlib.nullcontext():
            results = getattr(torch.ops.everyday, schema.name).default.op(**given)
            library.synchronize()
        if expected == FAILED:
            continue
        results = results if isinstance(results, tuple) else (results,)
        for actual, result in zip(results, schema.results, strict=True):
            array = expected[result.name]
            wanted = torch.tensor(array.flat(), dtype=actual.dtype).reshape(array.shape)
            slack = actual.is_floating_point() * (
                1e-2 if actual.itemsize == 2 else 1e-4
            )
            torch.testing.assert_close(
                actual.cpu(), wanted, rtol=slack, atol=slack, equal_nan=True
            )
    return expected != FAILED


@pytest.mark.parametrize("name", CALLS)
def test_an_everyday_kernel_keeps_its_meaning(built, device, name):
    library, kernels = built
    calls = (CALLS[name](*sizes) for sizes in SIZES)
    assert sum(agrees(library, kernels[name], call, device) for call in calls)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_kernel_keeps_its_meaning(built, device, seed):
    library, kernels = built
    if f"random_{seed}" not in kernels:
        pytest.skip("the generator refuses it")
    draw = random.Random(seed)
    for _ in range(12):
        n, m = (draw.choice([1, 2, 3, 5, 18, 35]) for _ in range(2))
        tensors = [torch.randint(min(n, m), shape) for shape in ((n,), (m,), (n, m))]
        numbers = [draw.choice([0, 1, 1, 2, 2, 3, 5, 17, -1]) for _ in range(2)]
        agrees(library, kernels[f"random_{seed}"], [*tensors, *numbers], device)
