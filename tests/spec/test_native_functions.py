"""ATen's and vLLM's schemas load as they stand, with only the op's name changed."""

import re

import pytest
import torch

from opforge import project
from opforge.spec.diagnostics import Report
from opforge.spec.loader import load
from opforge.spec.torch_files import aten_schemas
from support.diagnostics import diagnostics
from support.projects import write_project

EVERY = [schema for overloads in aten_schemas().values() for schema in overloads]
# Named tensors, which torch 2.11 still has, take a twentieth of its schemas.
FLOOR = 0.93 if any("Dimname" in schema for schema in EVERY) else 0.99
PLACEHOLDERS = {
    "Tensor": "torch.zeros(1)",
    "ScalarType": "f32",
    **dict.fromkeys(["int", "SymInt", "float", "Scalar"], "1"),
    **dict.fromkeys(["bool", "SymBool"], "True"),
}


def composite(number, schema):
    """An op with the schema, which returns something of each result's type."""
    name, rest = re.fullmatch(r"(\w+)(.*)", schema).groups()
    is_inplace = name.endswith("_") and not name.endswith("__")
    values = []
    for result in re.findall(
        r"\w+(?:\(.*?\))?(?:\[\])?(?= \w|,|\)?$)(?: \w+)?", rest.rpartition(") -> ")[2]
    ):
        kind, mark, is_list = re.match(r"(\w+)(\(.*?\))?(\[\])?", result).groups()
        base = mark and re.search(rf"Tensor\({mark[1]}.*?\)\S* (\w+)", rest)
        value = base[1] if base else PLACEHOLDERS.get(kind, "None")
        values.append(f"[{value}]" if is_list else value)
    func = f"op{number}{'_' * is_inplace}{rest}"
    return f"- func: {func}\n  composite: return {', '.join(values)}\n"


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    """The entries that load, and the schemas that torch is then given."""
    entries = [composite(*each) for each in enumerate(EVERY)]
    folder = tmp_path_factory.mktemp("aten")
    library = load(
        write_project(folder, "library: lib\nops:\n" + "".join(entries)), Report()
    )
    numbers = (int(re.search(r"\d+", op.name)[0]) for op in library.ops)
    return {
        n: (entries[n], op.schema) for n, op in zip(numbers, library.ops, strict=True)
    }


def test_nearly_every_schema_loads_and_takes_a_body(loaded, tmp_path):
    assert len(EVERY) > 2000 and len(loaded) >= FLOOR * len(EVERY)
    ops = "library: lib\nops:\n" + "".join(entry for entry, _ in loaded.values())
    assert len(project.check(write_project(tmp_path, ops))[1]) == len(loaded)


def meaning(schema):
    parsed = torch._C.parse_schema(schema.replace("SymBool", "bool"))
    return [
        (a.name.rstrip("_"), a.real_type, a.kwarg_only, a.is_write, default(a))
        for a in parsed.arguments + parsed.returns
    ]


def default(argument):
    return argument.default_value if argument.has_default_value() else ...


def test_torch_reads_each_as_it_reads_its_own(loaded):
    for number, (_, schema) in loaded.items():
        assert meaning(str(schema)) == meaning(EVERY[number]), EVERY[number]


@pytest.mark.parametrize(
    "schema",
    [
        "f(Tensor! out, Tensor!? z, Tensor? s, str kind, int[] n, ScalarType t) -> ()",
        "f(Tensor(a!)[] keys, Tensor[](b!) values, Tensor blocks) -> ()",
        "f(Tensor a, ScalarType? out_dtype=float16, SymInt n=0) -> Tensor[]",
        "f(int device) -> int",
    ],
)
def test_the_schemas_of_extensions(tmp_path, schema):
    ops = f"library: lib\nops:\n{composite(0, schema)}"
    [op] = project.check(write_project(tmp_path, ops))[1]
    assert meaning(str(op.op.schema)) == meaning(schema)


WRITER = "f(Tensor(a!) out, Tensor x, Tensor(b!)[] outs) -> Tensor(a!)"


@pytest.mark.parametrize(
    ("body", "underlined", "message"),
    [
        ("x.add_(1)", "x.add_(1)", "may write to 'x'; write to a clone(), or mark"),
        ("x.contiguous()[0] = 1", "x.contiguous()[0]", "may write to 'x'"),
        ("y = out if x.dim() else x; y += 1", "y += 1", "may write to 'x'"),
        ("torch.abs(out, out=x)", "torch.abs(out, out=x)", "may write to 'x'"),
        ("fill(x)", "fill(x)", "may write to 'x'"),
        ("out = x + 1", "out", "would not write to 'out'; use copy_()"),
        ("outs[0] = x + 1", "outs[0]", "would not write to 'outs'"),
        ("return x + 1", "x + 1", "must return 'out' itself"),
        ("y = out * 2 + out.add_(1)", "out.add_(1)", "a statement of its own"),
        ("y = out * 2 + bump(out)", "bump(out)", "a statement of its own"),
        ("y = [t.zero_() for t in outs]", "t.zero_()", "a statement of its own"),
        ("out[x.long()].zero_()", "out[x.long()].zero_()", "x[index] = y"),
        ("y = x + 1; v = y[0]; y += 1; out.copy_(v)", "y += 1", "a = a + b"),
        ("out.softmax_(0)", "out.softmax_", "x.copy_(value)"),
        ("out.add(1)", "out.add(1)", "not used"),
    ],
)
def test_a_write_that_cannot_mean_what_python_does(tmp_path, body, underlined, message):
    ops = f"""
    library: lib
    helpers: |
      def bump(t):
          t += 1
          return t
    ops:
    - func: fill(Tensor! t) -> ()
      pointwise: t = 1
    - func: {WRITER}
      composite: |
        {body}
    """
    [(_, _, text, found)] = diagnostics(tmp_path, ops)
    assert text == underlined and message in found


@pytest.mark.parametrize(
    ("func", "rest", "message"),
    [
        (
            "f(Tensor x, Device d) -> Tensor",
            "pointwise: return x * d",
            "the Device 'd'",
        ),
        ("f(Tensor x, ScalarType t=wide) -> Tensor", "pointwise: return x", "default"),
        (
            "f(Tensor x, ScalarType t) -> Tensor",
            "static: {t: [f32, any]}\n  pointwise: return t(x)",
            "'any' is not a value of ScalarType t",
        ),
        ("f(Tensor x) -> Tensor?", "pointwise: return x", "a composite can"),
        (
            "f(Tensor x) -> int",
            "autogen: [out]\n  composite: return 1",
            "always returns",
        ),
        (
            "f(int n) -> Tensor",
            "autogen: [inplace]\n  composite: return torch.ones(n)",
            "needs a Tensor to overwrite",
        ),
    ],
)
def test_misuse_is_named(tmp_path, func, rest, message):
    [(*_, found)] = diagnostics(
        tmp_path, f"library: lib\nops:\n- func: {func}\n  {rest}"
    )
    assert message in found
