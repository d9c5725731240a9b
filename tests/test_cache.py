"""Only the ops whose inputs changed are generated again, and to the same bytes."""

import json
import os
import random
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from opforge import cache, private_ops, project
from opforge.cache import Cache
from opforge.cli import main
from opforge.ir import builtins, strong_zeros
from opforge.spec.diagnostics import UserError
from support.projects import write_project

ROWS = "x: T[N]\nresult: T[N]\nfor n in grid(N):\n    result[n] = {}\n"
SCATTER = (
    "x: T[N]\nresult: T[N] = 0\nfor n in grid(N):\n    result[i64(x[n])] += x[n]\n"
)
# For each op, the entries that it may have. Some share a name in C++.
OPS = {
    "f": [
        {"pointwise": "return outer(x)"},
        {"pointwise": "check(x > 0, 'no')\nreturn log(x)"},
        {"pointwise": "return x * SCALE", "autogen": ["inplace"]},
    ],
    "_f": [{"pointwise": "return sin(x)"}, {"composite": "return x.cumsum(0)"}],
    "f_backward": [{"pointwise": "return f(x) + 1"}, {"pointwise": "return exp(x)"}],
    "k": [
        {"kernel": ROWS.format("inner(x[n])")},
        {"kernel": ROWS.format("f(x[n])")},
        {"kernel": SCATTER, "accumulate": "atomic"},
    ],
    "_k_derived_backward": [{"composite": "return x + 1"}],
    "c": [{"composite": "return k(f(x))"}, {"composite": "return _f(x) + f(x)"}],
    "d": [{"composite": "return c(x)"}, {"composite": "return _f(x)", "doc": "Other."}],
}
FORMULAS = {
    "f": [None, "grad * SCALE", "grad * cos(x)", "non_differentiable"],
    "f_backward": [None, "grad * f(x) if x > 0 else 0"],
    "k": [None, "_f(grad)"],
    "c": [None, "grad * 2"],
}
HELPERS = {
    "SCALE": ["SCALE = 2", "SCALE = 3"],
    "inner": ["def inner(a):\n    return a * SCALE", "def inner(a):\n    return a * a"],
    "outer": [
        "def outer(a):\n    return inner(a)",
        "def outer(a):\n    return tanh(a)",
    ],
    "sin": ["", "def sin(a):\n    return a + 1"],
}


class Project:
    def __init__(self, folder):
        self.folder, self.name, self.margin = folder, "lib", 0
        self.ops = {name: entries[0] for name, entries in OPS.items()}
        self.formulas = dict.fromkeys(FORMULAS)
        self.helpers = {name: texts[0] for name, texts in HELPERS.items()}

    def save(self):
        ops = [
            {"func": f"{name}(Tensor x) -> Tensor", "types": {"T": "f32"}, **entry}
            for name, entry in self.ops.items()
        ]
        helpers = "\n".join(self.helpers.values())
        text = yaml.dump({"library": self.name, "helpers": helpers, "ops": ops})
        entries = [
            {"name": name, "x": formula}
            for name, formula in self.formulas.items()
            if formula and name in self.ops
        ]
        return write_project(
            self.folder, "#\n" * self.margin + text, yaml.dump(entries)
        )

    def edit(self, draw):
        kind = draw.choice(["op"] * 3 + ["formula", "helper"] * 2 + ["remove", "move"])
        if kind == "remove":
            self.ops.pop(
                draw.choice(["_k_derived_backward", "d", "f_backward", "c"]), 0
            )
        elif kind == "move":
            self.margin += 1
            self.ops = dict(draw.sample(list(self.ops.items()), len(self.ops)))
            self.helpers = dict(draw.sample(list(self.helpers.items()), len(HELPERS)))
        else:
            own, table = {
                "op": (self.ops, OPS),
                "formula": (self.formulas, FORMULAS),
                "helper": (self.helpers, HELPERS),
            }[kind]
            name = draw.choice(list(table))
            own[name] = draw.choice(
                [e for e in table[name] if e != own.get(name)] or table[name]
            )


@pytest.fixture
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("OPFORGE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/generated"


@pytest.fixture
def lib(tmp_path, entries):
    return Project(tmp_path / "project")


@pytest.fixture
def printed(monkeypatch):
    """The ops that are compiled and printed, rather than taken from the cache."""
    names, fragment = set(), project.fragment

    def noted(library, ops, avoided):
        names.add(ops[0].op.name)
        return fragment(library, ops, avoided)

    monkeypatch.setattr(project, "fragment", noted)
    return names


def outcome(folder, store=None):
    try:
        return project.render(folder, store)
    except UserError as error:
        return str(error)


@pytest.mark.parametrize("seed", range(3))
def test_random_edits_give_the_bytes_of_a_cold_run(lib, seed):
    draw, valid = random.Random(seed), 0
    for _ in range(15):
        before = dict(lib.ops)
        lib.edit(draw)
        cold = outcome(lib.save())
        assert outcome(lib.folder, Cache()) == cold
        if isinstance(cold, str):
            lib.ops = before
        else:
            valid += 1
    assert valid >= 10


@pytest.mark.parametrize(
    ("table", "name", "new", "again"),
    [
        ("ops", "d", {"composite": "return c(x) + 1"}, {"d"}),
        ("ops", "d", {"composite": "return c(x)", "doc": "New."}, set()),
        ("ops", "k", {"kernel": ROWS.format("x[n] * 5")}, {"k", "c", "d"}),
        ("formulas", "c", "grad * 2", {"c", "d"}),
        ("helpers", "sin", HELPERS["sin"][1], {"_f", "_opforge_builtin"}),
        ("helpers", "unused", "unused = 1", set()),
    ],
)
def test_only_what_an_edit_reaches_is_generated(lib, printed, table, name, new, again):
    project.render(lib.save(), Cache())
    printed.clear()
    getattr(lib, table)[name] = new
    lib.margin += 3
    project.render(lib.save(), Cache())
    assert printed == again


def test_the_library_and_the_generator_are_inputs_too(lib, printed, monkeypatch):
    lib.ops = {"f": lib.ops["f"]}
    project.render(lib.save(), Cache())
    lib.name = "other"
    assert project.render(lib.save(), Cache()) == project.render(lib.folder)
    printed.clear()
    monkeypatch.setattr(cache, "_generator", lambda: ["another"])
    project.render(lib.folder, Cache())
    assert "f" in printed


def test_a_helper_counts_however_its_name_is_spelt(lib):
    lib.ops = {"f": {"pointwise": "y = x *\\\nﬁकि\nreturn y"}}
    for value in (2, 3):
        lib.helpers["odd"] = f"fiकि = {value}"
        assert project.render(lib.save(), Cache()) == project.render(lib.folder)


def test_a_derived_op_is_renamed_when_its_name_is_freed(lib):
    derived = "csrc/cpu/_k_derived_backward.cpp"
    assert derived not in project.render(lib.save(), Cache())[1]
    del lib.ops["_k_derived_backward"]
    assert derived in project.render(lib.save(), Cache())[1]


def test_an_edit_of_arithmetic_leaves_the_glue_alone(lib):
    _, before = project.render(lib.save())
    lib.ops["k"] = {"kernel": ROWS.format("inner(x[n]) * 7")}
    _, after = project.render(lib.save())
    changed = {path for path in before if before[path] != after[path]}
    assert changed and all(
        path.startswith(("csrc/cpu", "csrc/cuda")) for path in changed
    )


def test_ops_that_share_a_name_in_cpp_get_symbols_of_their_own(lib):
    lib.ops["d"] = OPS["d"][1]
    _, files = project.render(lib.save())
    defined = [
        line
        for path in ("library", "formulas", "tensor_code", "shapes")
        for line in files[f"csrc/torch/{path}.cpp"].split("\n")
        if line.startswith(("of::Op ", "of::Callee ", "OF_EXPORT "))
    ]
    names = [line.partition("(")[0] for line in defined]
    assert len(set(names)) == len(names)
    assert 'of::Callee f_op("lib::f", "");' in defined
    assert 'of::Callee f_op_2("lib::_f", "");' in defined


def test_another_process_finds_the_entries(lib, entries):
    types = {"T": "f32", "U": ["T", "f64", "i32", "i64", "u8"]}
    lib.ops = {
        "c": {
            "composite": "return x + 1",
            "types": types,
            "autogen": ["inplace", "out"],
        }
    }
    for seed in "12":
        command = [sys.executable, "-m", "opforge", "generate", str(lib.save())]
        subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": seed}, check=True)
    assert len(list(entries.iterdir())) == 1


def test_an_entry_keeps_tuples_and_lists_apart(entries):
    value = [("N", ["M"]), (), []]
    assert Cache().get("sizes", lambda: value) == value
    assert Cache().get("sizes", pytest.fail) == value


def rewrite(path, change):
    """Alters an entry, and gives it the right checksum."""
    content = zlib.compress(change(zlib.decompress(path.read_bytes()[32:])))
    path.write_bytes(cache._digest(bytes.fromhex(path.name) + content) + content)


def test_a_damaged_cache_does_no_harm(lib, entries, tmp_path):
    wanted = project.render(lib.save(), Cache())
    empty, short, flipped, swapped, folder, foreign, whole, *_ = sorted(
        entries.iterdir()
    )
    empty.write_bytes(b"")
    short.write_bytes(short.read_bytes()[:-9])
    flipped.write_bytes(
        flipped.read_bytes()[:99] + b"damage" + flipped.read_bytes()[105:]
    )
    swapped.write_bytes(whole.read_bytes())
    folder.unlink()
    folder.mkdir()
    call = {"$class": ["os", "mkdir"], "path": str(tmp_path / "made")}
    rewrite(foreign, lambda _: json.dumps(call).encode())
    assert project.render(lib.folder, Cache()) == wanted
    assert not (tmp_path / "made").exists()


def test_a_cache_that_cannot_be_written_does_no_harm(lib, entries):
    entries.parent.write_text("a file in the folder's place")
    assert project.render(lib.save(), Cache()) == project.render(lib.folder)


def test_runs_at_once_read_only_whole_entries(entries, monkeypatch):
    monkeypatch.setattr(cache, "_SPARE_ENTRIES", 1)
    texts = [random.Random(n).randbytes(20_000).hex() for n in range(4)]

    def run(number):
        store = Cache()
        found = store.get(number % 4, lambda: texts[number % 4])
        store.prune()
        return found

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(100))) == texts * 25


def test_the_longest_unused_entries_go(entries, monkeypatch):
    monkeypatch.setattr(cache, "_SPARE_ENTRIES", 2)
    for number in (0, 1, 2, 0, 3, 4):
        store = Cache()
        store.get(number, lambda: "kept")
        store.prune()
        for path in entries.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 10))
    assert [n for n in range(5) if Cache().get(n, lambda: None)] == [0, 3, 4]


def test_check_never_trusts_the_cache(lib, entries):
    folder = str(lib.save())
    assert main(["generate", folder]) == 0
    for path in entries.iterdir():
        rewrite(path, lambda text: text.replace(b"using of::Vec;", b"// Wrong."))
    assert main(["generate", folder, "--check"]) == 0
    assert main(["generate", folder]) == 0
    assert main(["generate", folder, "--check"]) == 1


def test_every_built_in_of_a_formula_is_found_by_its_name():
    known = [*vars(builtins).values(), *builtins.RULE_FUNCTIONS.values()]
    for each in [*known, *builtins.EXTREMES, *strong_zeros.STRONG.values()]:
        if isinstance(each, builtins.Builtin) and each.name != "-":
            assert private_ops._BUILTINS[each.name] is each
