"""`opforge explain`."""

import re
from functools import cache

import pytest

from opforge import project
from opforge.cli import main
from opforge.explain.report import explain
from support.projects import FIXTURES, write_project

checked = cache(project.check)


def sections(folder, name):
    _, *parts = explain(*checked(folder), name).split("\n\n")
    return dict(part.split("\n", 1) for part in parts)


@pytest.mark.parametrize(
    ("library", "name", "section", "words"),
    [
        (
            "scatters",
            "rows",
            "Schedule on cpu",
            "gives each thread elements of its own",
        ),
        ("scatters", "rows", "Schedule on cuda", "sorts the terms by their element"),
        ("scatters", "rows", "Schedule on cuda", "atomics, whose order cannot matter"),
        ("scatters", "rows_", "Slow schedules", "^  none$"),
        ("scatters", "strokes", "Slow schedules", "cuda, forward: .* runs twice"),
        ("scatters", "row_modes", "Slow schedules", "one thread takes every e"),
        ("scatters", "quick_rows", "Schedule on cuda", "in deterministic mode"),
        ("scatters", "quick_rows", "Determinism", "cuda, forward: varies"),
        ("scatters", "doubled_quickly", "Determinism", "why: quick_rows has 'accum"),
        ("scatters", "rows", "Synchronisations on cuda", "^  none$"),
        ("sized", "raster", "Synchronisations on cuda", "raster waits for 2 sizes"),
        ("sized", "repeat", "Synchronisations on cuda", "backward: torch.repeat_inter"),
        ("sized", "runs", "Slow schedules", "cuda, forward: serial: N steps run"),
        ("shaped", "drift", "Slow schedules", "each iteration of a loop"),
        ("shaped", "drift", "Slow schedules", "to avoid it, put the loop inside"),
        ("shaped", "drift", "Schedule on cpu", r"fills result  \[delegate_fill\]"),
        ("shaped", "softmax", "Slow schedules", "^  none$"),
        ("shaped", "softmax", "Schedule on cpu", "backward, in _softmax_backward"),
        ("shaped", "softmax", "Autograd", "^  the gradient of self saves result$"),
        ("shaped", "center", "Autograd", "saves no tensor"),
        ("shaped", "overlap_add", "Schedule on cuda", "inverts the subscripts"),
        ("handwritten", "row_sums", "Schedule on cpu", "calls kernels::row_sums"),
        ("handwritten", "row_sums", "Determinism", "why: .* hand-written kernel"),
    ],
)
def test_it_says_what_was_decided(library, name, section, words):
    assert re.search(words, sections(FIXTURES / library, name)[section])


@cache
def rendered(name):
    return project.render(FIXTURES / name)[1]


@pytest.mark.parametrize("name", ["handwritten", "sized"])
def test_the_files_are_those_that_are_generated(name):
    library, ops = checked(FIXTURES / name)
    text = "\n".join(explain(library, ops, op.name) for op in library.ops)
    listed = set(re.findall(rf"generated/{name}/(csrc/\S+)", text))
    assert listed == {path for path in rendered(name) if path.startswith("csrc/")}


@pytest.mark.parametrize("name", ["runs", "frequencies"])
def test_kernels_are_counted_as_they_are_generated(name):
    source = rendered("sized")[f"csrc/cuda/{name}.cu"]
    launches = len(re.findall(r"stage\.(?:template )?(?:run|bin)\b", source))
    text = sections(FIXTURES / "sized", name)["Kernels compiled"]
    assert f"and {launches} on cuda, for the layouts of 1 variant" in text


def test_the_command_prints_and_writes_nothing(tmp_path, capsys):
    ops = """
    library: lib
    ops:
    - func: double(Tensor self) -> Tensor
      types: {T: [i32, i64]}
      pointwise: return self * 2
    """
    folder = str(write_project(tmp_path, ops))
    assert main(["explain", "double", folder]) == 0
    assert "forward: 2 on each device" in capsys.readouterr().out
    assert main(["explain", "doubel", folder]) == 1
    assert "lib has no op 'doubel'; did you mean 'double'?" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["ops.yaml"]


def test_the_ir_is_dumped_after_each_pass_of_each_distinct_program(tmp_path, capsys):
    ops = """
    library: lib
    ops:
    - func: take(Tensor self, Tensor index) -> Tensor
      types: {T: [f16, f32, f64]}
      kernel: |
        self: T[N]
        index: i64[K]
        result: T[K]
        for k in grid(K):
            result[k] = self[index[k]]
    - func: double(Tensor self) -> Tensor
      types: {T: f32}
      pointwise: return self * 2
    - func: twice(Tensor self) -> Tensor
      composite: return double(double(self))
    """
    folder = str(write_project(tmp_path, ops))

    def dumped(name):
        assert main(["explain", name, folder, "--dump-ir"]) == 0
        return capsys.readouterr().out

    text = dumped("take")
    assert re.findall("^# .*", text, re.M) == [
        "# take, kernel for T=f16, shared by 1 other variant",
        "# take, kernel for T=f64",
    ]
    assert re.search(r"after insert_bounds_checks\n(.+\n)+ +check\(", text)
    assert "## cpu and cuda: after merge_tails: unchanged\n\n" in text
    assert "## cuda: after describe_launch\n" in text
    assert "## autodiff, backward: after vjp\n" in text
    assert re.findall("^# double, (.*) for T=f32", dumped("double"), re.M) == [
        "forward",
        "fused backward",
        "recorded backward",
    ]
    assert "no pass runs on it" in dumped("twice")


def test_only_the_op_and_what_it_may_call_are_compiled():
    _, ops = project.check(FIXTURES / "scatters", "doubled_quickly")
    names = {each.op.name for each in ops}
    assert {"doubled_quickly", "quick_rows"} <= names and "strokes" not in names
