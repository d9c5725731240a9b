"""What is within the stated limits works, and what is past them is refused."""

import textwrap

import pytest

from opforge import project
from opforge.cli import main
from opforge.spec.diagnostics import suggestion
from support.diagnostics import diagnostics, one_op
from support.projects import write_project

BODIES = ["pointwise", "kernel", "composite"]


def computing(body, value, before="pass", helpers="pass_ = 0"):
    """An op of any kind whose result is `value`, over its input `v`."""
    if body != "kernel":
        code = f"v = x\n{before}\nreturn {value}"
    else:
        loop = textwrap.indent(f"v = x[i]\n{before}\nresult[i] = {value}", "  ")
        code = f"x: T[N]\nresult: T[N]\nfor i in grid(N):\n{loop}"
    return one_op(code, helpers=helpers).replace("pointwise", body)


def helpers(depth, step):
    lines = [f"def h{i + 1}(a): return {step.format(f'h{i}')}" for i in range(depth)]
    return "\n".join(["def h0(a): return a * a", *lines])


def message(folder, ops):
    [found] = diagnostics(folder, ops)
    return found[3]


def test_a_file_of_more_than_8_mebibytes_is_not_read(tmp_path):
    assert "at most 8 MiB" in message(tmp_path, one_op("return x") + "#" * (8 << 20))


@pytest.mark.parametrize(
    ("ops", "expected"),
    [
        ("[" * 200 + "]" * 200, "the limit is 100 levels"),
        ("&a [*a]", "'*a' stands inside what it names"),
        (
            "\n- &a0 {}" + "".join(f"\n- &a{i + 1} {{<<: *a{i}}}" for i in range(200)),
            "the limit is 100 levels",
        ),
        (
            "\n- &a0 []" + "".join(f"\n- &a{i + 1} [*a{i}, *a{i}]" for i in range(50)),
            "aliases written out, the file would pass the limit of 8 MiB",
        ),
    ],
    ids=["nesting", "alias cycle", "nested aliases", "doubling aliases"],
)
def test_yaml_past_a_limit(tmp_path, ops, expected):
    assert expected in message(tmp_path, f"library: lib\nops: {ops}")


def test_many_ops_may_merge_one(tmp_path):
    ops = "library: lib\nops:\n- &a {func: a(Tensor x) -> Tensor, composite: return x}"
    ops += "".join(
        f"\n- {{<<: *a, func: f{i}(Tensor x) -> Tensor}}" for i in range(200)
    )
    assert len(project.check(write_project(tmp_path, ops))[1]) == 201


def test_includes_go_100_deep(tmp_path):
    for i in range(101):
        (tmp_path / f"{i}.yaml").write_text(f"include: {i + 1}.yaml")
    (tmp_path / "101.yaml").write_text(one_op("return x").replace("library: lib", ""))
    assert project.check(write_project(tmp_path, "library: lib\ninclude: 2.yaml"))[1]
    assert "at most 100 deep" in message(tmp_path, "library: lib\ninclude: 1.yaml")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("./ops.yaml", "include each other"),
        ("link.yaml", "include each other"),
        ("loop.yaml", "there is no file"),
        ("long" * 99, "there is no file"),
        (r'"a\0"', "there is no file"),
    ],
)
def test_an_include_that_leads_nowhere(tmp_path, name, expected):
    (tmp_path / "link.yaml").symlink_to("ops.yaml")
    (tmp_path / "loop.yaml").symlink_to("loop.yaml")
    assert expected in message(tmp_path, f"library: lib\ninclude: {name}")


@pytest.mark.parametrize("body", BODIES)
def test_code_nests_500_deep(tmp_path, body):
    ops = computing(body, " + ".join("v" * 490))
    assert main(["generate", str(write_project(tmp_path, ops))]) == 0
    for terms in (510, 9999):
        ops = computing(body, " + ".join("v" * terms))
        assert "the limit is 500 levels" in message(tmp_path, ops)


@pytest.mark.parametrize("body", BODIES)
def test_calls_nest_200_deep(tmp_path, body):
    chain = helpers(210, "{}(a) + 1")
    ops = computing(body, "h195(v)", helpers=chain)
    assert project.check(write_project(tmp_path, ops))[1]
    ops = computing(body, "h205(v)", helpers=chain)
    assert "the limit is 200 calls" in message(tmp_path, ops)


@pytest.mark.parametrize("body", ["pointwise", "kernel"])
def test_loops_inside_one_another_do_not_multiply_the_work(tmp_path, body):
    loops = "".join(f"{' ' * i}for t{i} in range(2):\n" for i in range(20))
    ops = computing(body, "v", f"{loops}{' ' * 20}v += 1")
    assert project.check(write_project(tmp_path, ops))[1]


@pytest.mark.parametrize("body", ["pointwise", "composite"])
@pytest.mark.parametrize(
    ("value", "before"),
    [
        ("h40(v)", "pass"),
        ("v + len(a)", "a = (1, 2)" + "\na = a + a" * 40),
        ("v + len(a)", "a = (v, v)" + "\na = (a, a)" * 40),
    ],
    ids=["calls", "long tuples", "nested tuples"],
)
def test_code_that_keeps_doubling_is_refused(tmp_path, body, value, before):
    ops = computing(body, value, before, helpers(40, "{0}(a) + {0}(a + 1)"))
    assert "the limit is 50,000 operations" in message(tmp_path, ops)


def test_a_constant_that_keeps_doubling_is_refused(tmp_path):
    ops = computing("pointwise", "v + a", "a = 3" + "\na = a * a" * 40)
    assert "at most 14,000 bits" in message(tmp_path, ops)


def test_depth_that_only_unrolling_makes_is_no_traceback(tmp_path, capsys):
    ops = one_op("return sum([x * i for i in range(5000)])")
    assert main(["generate", str(write_project(tmp_path, ops))]) == 1
    assert capsys.readouterr().err.startswith("ops.yaml:5:9: error: 'f' is too large")


def arguments(kind, number):
    listed = "".join(f", {kind} a{i}" for i in range(number))
    return f"f(Tensor x{listed}) -> Tensor"


@pytest.mark.parametrize(
    ("func", "expected"),
    [
        (arguments("int?", 40), "kernels; the limit is 1024"),
        (arguments("int", 60), "at most 60 arguments"),
        ("f(Tensor x, int[1000000000] a=1) -> Tensor", "at most 10,000"),
        ("f" * 201 + "(Tensor x) -> Tensor", "at most 200 characters"),
        (f"f(Tensor{'()' * 50} x y) -> Tensor", "expected a type and a name"),
        (f"f(Tensor x, int a={'-' * 9999}1) -> Tensor", "not a default"),
    ],
    ids=["variants", "arguments", "list", "name", "brackets", "default"],
)
def test_a_schema_past_a_limit(tmp_path, func, expected):
    assert expected in message(tmp_path, one_op("return x", func))


@pytest.mark.parametrize("slip", ["xcale_500_rows", "scale_500_rowz", "scale_500_ows"])
def test_a_slip_is_mended_among_very_many_names(slip):
    known = [f"scale_{i}_rows" for i in range(1000)]
    assert suggestion(slip, known) == "; did you mean 'scale_500_rows'?"
