"""Calls of every record of the table of torch's functions, in every spelling.

A new record gets its arguments from the annotations. If torch refuses those, its tests
fail until `SAMPLES` has better ones.
"""

import functools
import textwrap
import warnings
from dataclasses import dataclass

import torch

from opforge.frontend.composite import table, types
from opforge.frontend.composite.records import Owner, TorchFunction

BY_ANNOTATION = {
    **{"Tensor": "block", "Like": "block", "Index": "index", "Tensors": "[x, y]"},
    **{"Scalar": "f", "float": "f", "int": "n", "size": "k", "pair": "[k, n]"},
    **{"ints": "[0, -1]", "sizes": "[k, 3, 4]", "dtype": "torch.float32"},
    "device": "x.device",
}
# By parameter, or by "parameter: annotation". The first tensor is `cube` otherwise.
SAMPLES = {
    "t diag": {"input": "x"},
    "view reshape": {"size": "[k, -1]", "shape": "[k, -1]"},
    "sum_to_size": {"size": "[3, n]"},
    "expand broadcast_to expand_as": {"input": "x"},
    "view_as reshape_as": {"other": "block.mT"},
    "permute": {"dims": "[k, 0, n]"},
    "squeeze": {"input": "x[None, :, None, :, None]"},
    "transpose swapaxes": {"dim0": "0", "axis0": "0"},
    "movedim": {"destination": "[n, 0]"},
    "flatten": {"start_dim": "0"},
    "unflatten": {"dim": "-1", "sizes": "[k, -1]"},
    "narrow": {"start": "n"},
    "slice slice_scatter": {"dim": "-1", "start": "n", "end": "4"},
    "slice_scatter": {"src": "block[..., :2]", "required": {"src": "block"}},
    "diagonal diag_embed": {"dim1": "-1", "dim2": "0"},
    "unfold": {"size": "k", "dilation": "[n, k]", "stride": "[n, k]"},
    "roll": {"shifts": "[n, k]", "required": {"shifts": "[k]"}},
    "pad": {"pad": "[k, n]", "mode": "'constant'"},
    "chunk": {"chunks": "k"},
    "split split_with_sizes": {
        **dict.fromkeys(["split_size: sizes", "split_sizes"], "[n, k]"),
        **{"split_size_or_sections: sizes": "[n, k]", "input": "x[:, :3]"},
        "tensor": "x[:, :3]",
    },
    "to type_as": {"tensor": "index", "other": "index"},
    "result_type": {"tensor": "index"},
    "promote_types": {"type1": "torch.int64"},
    "tensor scalar_tensor full": {"data": "k", "s": "k", "fill_value": "k"},
    "arange linspace": {"start": "n", "end": "5", "steps": "4"},
    "eye": {"m": "3"},
    "sparse_coo_tensor": {"indices": "index[None]", "values": "x", "size": "[5, 4]"},
    "acosh": {"input": "x + 1"},
    "floor ceil round trunc frac int long": {"input": "cube * 9"},
    "isnan isinf isfinite nan_to_num": {
        **{"input": "cube.round() / block.round()", "posinf": "2.0", "neginf": "3.0"}
    },
    "bitwise_not bitwise_and bitwise_or bitwise_xor": {
        **{"input": "index", "other: Tensor": "index + 1", "other: Scalar": "3"}
    },
    "logical_not logical_and logical_or logical_xor all any bool nonzero": {
        **{"input": "cube.round()", "other": "block.round()"}
    },
    "add sub": {"alpha": "3"},
    "div": {"rounding_mode": "'floor'"},
    "clamp clip": {"min: Scalar": "-0.5", "min: Tensor": "block - 1"},
    "where masked_fill masked_select": {
        **{"condition": "mask", "mask": "mask", "value: Tensor": "y.sum()"},
        "other: Scalar": "k",
    },
    "lerp": {"weight: Tensor": "x"},
    "addcmul addcdiv": {"tensor1": "x"},
    "gelu": {"approximate": "'tanh'"},
    "softplus": {"beta": "k"},
    "sum mean nansum prod cumsum cumprod softmax log_softmax norm vector_norm": {
        **{"input": "cube.float()", "x": "cube.float()", "dtype": "torch.float64"}
    },
    "norm vector_norm": {
        "input": "x.float()",
        "p": "3",
        "ord": "n",
        "ord: str": "'nuc'",
    },
    "var std": {"correction": "0"},
    "diff": {"n": "k"},
    "gather scatter scatter_add scatter_reduce take_along_dim": {
        **{"input": "x", "src": "y", "dim": "0", "reduce": "'amax'"},
        **{"index": "index[None]", "indices": "index[:, None]"},
    },
    "index_add index_copy": {"index": "index[:2]", "source": "block[:, :2]"},
    "select_scatter": {"src": "block[:, 0]"},
    "repeat_interleave": {
        **{"input": "x[None, :, 0]", "repeats: Index": "index + index // 2"},
        "output_size": "6",
    },
    "bincount": {"input": "index", "weights": "x[:, 0]", "minlength": "5"},
    "searchsorted": {"sorted_sequence": "x.sort()[0]", "input": "x"},
    "one_hot": {"input": "index", "num_classes": "5"},
    "matmul bmm": {"other": "y.T", "mat2": "block.mT"},
    "mm": {"input": "x", "mat2": "y.T"},
    "mv dot outer": {"input": "x[0]", "vec": "y[0]", "tensor": "y[0]", "vec2": "y[0]"},
    "mv": {"input": "x"},
    "addmm baddbmm": {
        **{"input": "x[:, :3]", "mat1": "x", "mat2": "y.T", "alpha": "k"},
        **{"batch1": "cube", "batch2": "block.mT"},
    },
    "linear": {"weight": "y", "bias": "x[:, 0]"},
    "einsum": {"equation": "'ij,kj->ik'"},
}
# These take their tensors one by one, and so not by name.
ONLY_SPREAD = ("broadcast_tensors", "einsum")


def arguments(device, s):
    x, y, z = 0.1 + 0.8 * torch.rand(3, 3, 4, dtype=torch.float64, device=device)
    cube, block = x.new_empty(2, 2, 3, 4).uniform_(-0.9, 0.9)
    return {
        **{"x": x, "y": y, "cube": cube, "block": block},
        "index": torch.tensor([2, 0, 2], device=device),
        **{"mask": z > 0.5, "xs": [y, z], "n": 1, "k": 2, "f": 0.75, "s": s},
        **{"flag": True, "mode": "sum", "dims": [0, -1], "sizes": [2, 6]},
        **{"no_int": None, "some_int": 3, "no_tensor": None, "some_tensor": z},
    }


def in_python(body, values):
    names = {"torch": torch}
    exec(f"def f({', '.join(values)}):\n{textwrap.indent(body, '  ')}", names)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return names["f"](**values)


def real_function(owner, name):
    """torch's function of a full name, if it has one."""
    holder = functools.reduce(getattr, owner.value.split(".")[1:], torch)
    found = getattr(holder, name, None)
    return found if callable(found) else None


def owners(record):
    """Those of which torch has the function, and for which this record stands."""
    return [
        owner
        for owner in Owner
        if real_function(owner, record.name)
        and record in table.records(owner, record.name)
    ]


def spell(owner, name, positional, keywords):
    if owner is Owner.TENSOR:
        receiver, *positional = positional
    prefix = f"({receiver})" if owner is Owner.TENSOR else owner.value
    named = [f"{word}={value}" for word, value in keywords.items()]
    return f"{prefix}.{name}({', '.join([*positional, *named])})"


@dataclass(frozen=True)
class Case:
    """One call of a record. `given` has the text of each argument."""

    record: TorchFunction
    given: dict[str, str]

    def _spelt(self, owner, count, spreads=False):
        """With at most `count` arguments by position."""
        slots = [slot for slot in self.record.slots if slot.name in self.given]
        first = [s.name for s in slots if not s.keyword_only][:count]
        positional = [self.given[name] for name in first]
        if spreads:
            positional[-1] = positional[-1][1:-1]
        keywords = {
            name: text for name, text in self.given.items() if name not in first
        }
        return spell(owner, self.record.name, positional, keywords)

    @property
    def by_keyword(self):
        return [self._spelt(o, o is Owner.TENSOR) for o in owners(self.record)]

    @functools.cached_property
    def spellings(self):
        found, count = [], len(self.given)
        for owner in owners(self.record) or [Owner.TORCH]:
            fewest = int(owner is Owner.TENSOR)
            found += [self._spelt(owner, n) for n in range(count, fewest - 1, -1)]
            if any(slot.is_variadic for slot in self.record.slots):
                found.append(self._spelt(owner, count, spreads=True))
        return list(dict.fromkeys(found))

    def body(self, call):
        """Returns the result as a list of tensors."""
        result = self.record.result
        if types.holds_tensors(result):
            return f"return [{'*' * (result is not types.TENSOR)}{call}]"
        if result in types.NUMBERS:
            return f"return [x.new_full([], {call})]"
        return f"return [x.{'to' if result is types.DTYPE else 'new_zeros'}({call})]"

    def in_torch(self, values):
        """The result of each spelling that torch takes."""
        found = {}
        for call in self.spellings:
            # Python has only ATen's own op for what a subscript does.
            real = call.replace("torch.slice(", "torch.ops.aten.slice.Tensor(")
            if real != call and "input=" in call:
                continue
            try:
                found[call] = in_python(self.body(real), values)
            except TypeError:
                continue
        return found


def _sample(record, position, samples):
    slot = record.slots[position]
    annotation = slot.annotation
    for key in (f"{slot.name}: {annotation}", slot.name):
        if key in samples:
            return samples[key]
    if annotation == "bool":
        return str(slot.default is not None and not slot.default.value)
    is_first = annotation in ("Tensor", "Like") and (
        position == 0 or slot.name == "input"
    )
    return "cube" if is_first else BY_ANNOTATION[annotation]


def _cases(record):
    """One with every argument, and one with the defaults."""
    samples = {}
    for names, more in SAMPLES.items():
        samples |= more if record.name in names.split() else {}
    every = {s.name: _sample(record, at, samples) for at, s in enumerate(record.slots)}
    yield Case(record, every)
    fewest = {s.name: every[s.name] for s in record.slots if not s.default}
    fewest |= samples.get("required", {})
    if record.name in ("clamp", "clip"):
        fewest["min"] = every["min"]
    if fewest != every:
        yield Case(record, fewest)


# The records for a formula's own tensors are tested by the formulas of the fixture.
CASES = [
    case
    for records in table.FUNCTIONS.values()
    for record in records
    if record.slots[0].type is not types.DESCRIBED
    for case in _cases(record)
]
