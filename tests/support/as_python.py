"""Runs a kernel's body as plain Python, which is what defines its result."""

import ast
import itertools
import math

from support.kernels import FAILED


class _Elements(dict):
    def __getitem__(self, at):
        return super().__getitem__(at if isinstance(at, tuple) else (at,))

    def __setitem__(self, at, value):
        super().__setitem__(at if isinstance(at, tuple) else (at,), value)


class _Dialect(ast.NodeTransformer):
    def visit_AnnAssign(self, node):
        if not node.value:
            return None
        shape, start = map(ast.unparse, (node.annotation.slice, node.value))
        return ast.parse(f"{node.target.id} = filled({start}, {shape})").body[0]

    def visit_Call(self, node):
        """Each term of a search comes with its loops' names."""
        match self.generic_visit(node):
            case ast.Call(ast.Name("argmax" | "argmin"), [ast.GeneratorExp() as terms]):
                names = ", ".join(
                    ast.unparse(c.target).strip("()") for c in terms.generators
                )
                pair = f"{ast.unparse(terms.elt)}, ({names})"
                terms.elt = ast.parse(pair, mode="eval").body
        return node


def _search(sign):
    def search(terms, default=None):
        pairs = (
            [(t, at) for at, t in enumerate(terms)]
            if isinstance(terms, list | tuple)
            else list(terms)
        )
        if not pairs and default is not None:
            return default
        return max(pairs, key=lambda p: (1, 0) if p[0] != p[0] else (0, sign * p[0]))[1]

    return search


def _grid(*axes):
    ranges = [axis if isinstance(axis, range) else range(axis) for axis in axes]
    return itertools.product(*ranges) if axes[1:] else ranges[0]


def _filled(start, shape):
    axes = map(range, shape if isinstance(shape, tuple) else [shape])
    return _Elements.fromkeys(itertools.product(*axes), start)


_NAMES = {
    **{"argmax": _search(1), "argmin": _search(-1), "grid": _grid, "scan": range},
    **{"filled": _filled, "prod": math.prod},
    **{name: getattr(math, name) for name in ("exp", "tanh", "inf")},
    "logaddexp": lambda a, b: math.log(math.exp(a) + math.exp(b)),
    "fma": lambda a, b, c: a * b + c,
}


def as_python(body, arguments):
    """`result` in row-major order, or FAILED, for the arguments of `kernels.SCHEMA`."""
    x, y, m, n, k = arguments
    tensors = {"self": x, "y": y, "m": m}
    names = {name: _Elements(array.elements) for name, array in tensors.items()}
    names |= {**_NAMES, "n": n, "k": k, "N": m.shape[0], "M": m.shape[1]}
    try:
        exec(ast.unparse(_Dialect().visit(ast.parse(body))), names)
    except (LookupError, ValueError, ZeroDivisionError):
        return FAILED
    return list(names["result"].values())
