"""Random kernels that store into their arguments."""

import random

from support.kernels import DECLARATIONS, _Writer, kernel_op

_SCHEMA = "f(Tensor(a!) self, Tensor y, Tensor! m, int n, int k) -> ()"


def random_kernel(seed):
    """It takes `random_arguments`."""
    writer = _Writer(random.Random(seed))
    lines = []
    for _ in range(writer.pick(1, 1, 2)):
        writer.written = [writer.pick("self", "m")]
        if writer.chance(0.5):
            lines += writer.fill(writer.written[0], [])
        else:
            lines += writer.statement({}, [], 0, in_range=False)
    return kernel_op(DECLARATIONS + "\n".join(lines), _SCHEMA)
