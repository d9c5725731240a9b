"""A float32 kernel does no double arithmetic that its body did not ask for."""

import re
import subprocess

import pytest

from opforge import project
from opforge.ir import builtins
from opforge_ops._runtime import toolchain
from support.projects import write_project

pytestmark = pytest.mark.compiled

# CUDA's own sinf, cosf and tanf hold a few f64 instructions.
CALLS = [
    f"{name}({', '.join('xyx'[: builtin.arity])})"
    for name, builtin in builtins.FUNCTIONS.items()
    if name not in ("sin", "cos", "tan")
]
OPS = f"""
library: precision
ops:
- func: single(Tensor x, Tensor y, float a, Scalar s, int n) -> Tensor
  types: {{T: [f16, bf16, f32, f64]}}
  pointwise: |
    total = {" + ".join(CALLS)}
    total += x**y + x**2.5 + x // y + x % 0.3 + T(x * 0.1)
    total += pi * a / n + s + log(a) + exp(n)
    return total + i32(x) % i32(y) + i64(x) // i64(y) + (0.1 if x > 1e-3 else inf)
- func: asking(Tensor x) -> Tensor
  types: {{T: f32}}
  pointwise: return log(f64(x)) * 0.1
"""
DERIVATIVES = """
- {name: single, x: grad * a * log1p(x) / 3, y: 0.5 * grad}
- {name: asking, x: non_differentiable}
"""

X86_DOUBLES = re.compile(
    r"\tv?(?:(?:add|sub|mul|div|sqrt|min|max|round|rndscale|u?comi|f\w+\d{3})[sp]d|cvt\w*[sp]d\w*)\b"
)
DOUBLE_CALLS = re.compile(
    r" U (?:exp|expm1|log|log1p|log2|pow|sin|cos|tan|tanh|erfc?|lgamma|atan2"
    r"|fmod|fma|sqrt"
    r"|floor|ceil|trunc|rint|nearbyint|Sleef_\w+d\d+\w*)$",
    re.M,
)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A folder in which `src` holds the package's sources, as it does in a build."""
    folder = write_project(tmp_path_factory.mktemp("precision"), OPS, DERIVATIVES)
    package, changes = project.generate(folder)
    changes.apply()
    # f32 shares its template with f64, which is then left uninstantiated.
    for path in package.glob("csrc/c*/single.*"):
        text, routes = re.subn(r"if \(call.is\(of::f64\)\).*", "", path.read_text())
        assert routes == 1 and "for f32, f64." in text
        path.write_text(text)
    (folder / "src").symlink_to(package / "csrc")
    (folder / "src/runtime").symlink_to(package / "_runtime")
    return folder


def output_of(command, folder):
    return subprocess.run(
        command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


@pytest.mark.parametrize("capability", toolchain.CAPABILITIES)
def test_cpu_object_code_has_no_doubles(sources, capability):
    def doubles(op):
        flags = [*toolchain.host_flags(), *toolchain.capability_flags(capability)]
        output_of(
            [*toolchain.compiler(), *flags, "-c", f"src/cpu/{op}.cpp", "-o", "op.o"],
            sources,
        )
        instructions = X86_DOUBLES.findall(
            output_of(["objdump", "-d", "op.o"], sources)
        )
        return instructions, DOUBLE_CALLS.findall(output_of(["nm", "op.o"], sources))

    assert doubles("single") == ([], [])
    assert all(doubles("asking"))


@pytest.mark.skipif(not toolchain.find_nvcc(), reason="there is no nvcc")
def test_ptx_has_no_doubles_and_moves_16_bytes_at_a_time(sources):
    def ptx(op):
        flags = ["-Isrc", *toolchain.device_flags(), "-ptx", "-o", "op.ptx"]
        output_of([*toolchain.nvcc(), *flags, f"src/cuda/{op}.cu"], sources)
        return (sources / "op.ptx").read_text()

    doubles = re.compile(r"^\s*[a-z][\w.]*\.f64\b.*", re.M)
    assert not doubles.findall(ptx("single"))
    asking = ptx("asking")
    assert doubles.findall(asking)
    assert re.search(r"ld\.global(\.nc)?\.v4\.[fub]32", asking)
    assert re.search(r"st\.global\.v4\.[fub]32", asking)
