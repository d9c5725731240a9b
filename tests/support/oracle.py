"""The interpreter, applied to tensors element by element."""

from functools import cache

import torch

from opforge import project
from opforge.ir import interpreter
from support.projects import generate_library


@cache
def kernels(library):
    _, ops = project.check(generate_library(library).parent.parent)
    return {op.forward.op.name: op.forward for op in ops}


def interpret(library, op, *arguments):
    """What a fixture's op gives for 1-D CPU tensors of one dtype and length."""
    tensors = [argument for argument in arguments if torch.is_tensor(argument)]
    dtype, length = tensors[0].dtype, len(tensors[0])
    [function] = [
        variant.function
        for variant in kernels(library)[op].variants
        if f"torch.{variant.case.dtype.torch_name}" == str(dtype)
    ]
    columns = [a.tolist() if torch.is_tensor(a) else [a] * length for a in arguments]
    rows = [interpreter.run(function, row) for row in zip(*columns, strict=True)]
    results = tuple(
        torch.tensor(column, dtype=dtype) for column in zip(*rows, strict=True)
    )
    return results if len(results) > 1 else results[0]
