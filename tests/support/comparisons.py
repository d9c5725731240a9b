"""Compares an op and its derivatives with a plain-torch formula in f64."""

import torch
from torch.utils._pytree import tree_leaves

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.bfloat16: 2e-2}


def is_float(value):
    return torch.is_tensor(value) and value.is_floating_point()


def placed(arguments, dtype, device):
    return [
        x.to(device, dtype if is_float(x) else x.dtype) if torch.is_tensor(x) else x
        for x in arguments
    ]


def of_floats(function, arguments):
    """The function of its float tensors alone, and those tensors."""

    def call(*floats):
        given = iter(floats)
        results = function(*(next(given) if is_float(x) else x for x in arguments))
        return tuple(tree_leaves(results))

    return call, tuple(filter(is_float, arguments))


def noise(tensors, seed):
    """Values that every float dtype holds exactly."""
    draw = torch.Generator().manual_seed(seed)
    return tuple(torch.randn(x.shape, generator=draw).bfloat16().to(x) for x in tensors)


def gradients(call, inputs, wanted=None):
    """The results, and then the gradients of the inputs at the `wanted` positions."""
    wanted = range(len(inputs)) if wanted is None else wanted
    leaves = [x.detach().requires_grad_(at in wanted) for at, x in enumerate(inputs)]
    results = call(*leaves)
    total = sum((y * g).sum() for y, g in zip(results, noise(results, 0), strict=True))
    return results, torch.autograd.grad(total, [leaves[at] for at in wanted])


def tangents(call, inputs):
    return torch.func.jvp(call, inputs, noise(inputs, 1))[1]


def _pulled(call):
    """The gradients, with seeds that vary too."""

    def pulled(*inputs):
        results, pull = torch.func.vjp(call, *inputs)
        return pull(tuple(map(torch.mul, results, noise(results, 2))))

    return pulled


def _pushed(call):
    return lambda *x: torch.func.jvp(call, x, tuple(map(torch.mul, x, noise(x, 3))))[1]


SECOND_DERIVATIVES = {
    "reverse over reverse": lambda call, inputs: gradients(_pulled(call), inputs),
    "forward over reverse": lambda call, inputs: tangents(_pulled(call), inputs),
    "reverse over forward": lambda call, inputs: gradients(_pushed(call), inputs),
    "forward over forward": lambda call, inputs: tangents(_pushed(call), inputs),
}


def assert_alike(measure, op, formula, arguments):
    """`measure` takes a function and its inputs. A tensor's largest sets the scale."""
    call, inputs = of_floats(op, arguments)
    found = tree_leaves(measure(call, inputs))
    exact = measure(*of_floats(formula, placed(arguments, torch.float64, "cpu")))
    tolerance = max(TOLERANCES[x.dtype] for x in inputs)
    for actual, expected in zip(found, tree_leaves(exact), strict=True):
        scale = max(1, expected.abs().max().item())
        torch.testing.assert_close(
            actual.to(expected), expected, rtol=0, atol=tolerance * scale
        )


def saved_by(function, *arguments):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        function(*arguments)
    return saved
