"""What a scan may carry, and how each value is updated."""

import random

import pytest

from opforge import ir
from opforge.analysis.recurrences import find_recurrences
from opforge.ir.printer import to_text
from support.diagnostics import diagnostics
from support.gradients import assert_differentiates, derived_ops
from support.kernels import planned
from support.scan_kernels import arguments_from, compare_with_python, in_rows, op_of

EACH = "for c in range(n + 1): "


def scanning(step, loop="scan"):
    lines = "g, h = 1.0, 0.5", f"for t in {loop}(M):", "  a, b = y[t], m[i, t]"
    steps = (f"  {line}" for line in step.split(";"))
    body = in_rows(";".join([*lines, *steps, "result[i, 3] += g + h"]))
    return "tmp: T[N, M + 4] = 0\n" + body


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("h -= b;g /= 2", "g: product, h: sum"),
        ("h = fma(a, h, b);g = b - g", "g: affine, h: affine"),
        ("h += a * (b - h);g = min(b, g, a)", "g: min, h: affine"),
        ("h = logaddexp(b, h)", "h: logaddexp"),
        ("if a > 0: continue;h = max(h, b)", "h: max"),
        ("h = b if a > 0 else h + b", "h: sum resets"),
        ("if a > 0: h *= a;else: h += b", "h: affine"),
        ("h = g * h + b;g += a", "g: sum, h: affine g"),
        ("h += b;g = tanh(h)", "g: kept resets h, h: sum"),
        (EACH + "h += b * c", "h: sum"),
        (EACH + "result[i, c] = a * result[i, c] + b", "result: affine"),
        (EACH + "result[i, c] *= a;" + EACH + "result[i, c] += b", "result: affine"),
        (
            "result[i, 0] += b;result[i, 1] = max(result[i, 1], a)",
            "result: max, result: sum",
        ),
        ("h = a * h + tmp[i, t];tmp[i, t] = tanh(h)", "h: affine"),
        ("tmp[i, 0] = b;tmp[i, 0] = tanh(tmp[i, 0]);h += tmp[i, 0]", "h: sum"),
        ("h += b;if h > 0: result[i, 0] += 1", "h: sum"),
        ("own: T[2] = 1;own[0] = tanh(own[1] * own[0] + b);h += own[0]", "h: sum"),
    ],
)
def test_each_carried_value_has_its_recurrence(tmp_path, step, expected):
    program, _, _ = planned(tmp_path, op_of(scanning(step)))
    [loop] = (s for s in ir.find(ir.For, *program.body.statements) if s.is_scan)
    found = [
        " ".join([f"{state.name}:", r.family.name.lower(), *["resets"] * r.resets])
        + "".join(f" {other.name}" for other in r.inputs)
        for state, r in find_recurrences(loop).items()
    ]
    assert ", ".join(sorted(found)) == expected
    assert " in scan(0, M)" in to_text(program.body)
    assert compare_with_python(tmp_path, scanning(step), calls=2) == 2


@pytest.mark.parametrize(
    ("step", "place", "cause"),
    [
        ("h = tanh(h + b)", "h", "not associative"),
        ("h = h * h + b", "h", "not associative"),
        ("h = b / (h + 9)", "h", "not associative"),
        ("h = max(h + b, 0)", "h", "not associative"),
        ("h = i64(h + b)", "h", "not associative"),
        ("if b > h: h = b", "h", "a condition"),
        ("h += b;if h > 0: g += 1", "g", "a condition"),
        ("g, h = h + b, g", "g", "each computed from the other"),
        ("tmp[i, t] = h;h = tanh(tmp[i, t])", "h", "not associative"),
        ("tmp[i, t + 1] = tmp[i, t] + b", "tmp[i, t + 1]", "other elements"),
        (EACH + "tmp[i, c] = tanh(tmp[i, c])", "tmp[i, c]", "not associative"),
        (
            EACH + "tmp[i, c] += sum(tmp[i, d] for d in range(k))",
            "tmp[i, c]",
            "other elements",
        ),
        ("if tmp[i, 0] > 0: tmp[i, 0] += b", "tmp[i, 0]", "a condition"),
        ("if a > 0: break", "for t in scan(M):", "no 'break'"),
    ],
)
def test_anything_else_is_refused_and_works_with_range(tmp_path, step, place, cause):
    [(_, _, underlined, message)] = diagnostics(tmp_path, op_of(scanning(step)))
    assert underlined == place and cause in message and "use range()" in message
    assert planned(tmp_path, op_of(scanning(step, "range")))


def test_a_flag_may_short_circuit(tmp_path):
    step = "for t in scan(M):;  seen = seen or m[i, t] < 0;  good = good and y[t] > -1;"
    body = in_rows(f"seen, good = False, True;{step}result[i, 0] = seen + 2 * good")
    assert compare_with_python(tmp_path, body) == 6


@pytest.mark.parametrize("size", ["3", "N"])
def test_a_scan_carries_a_local_array_and_has_its_derivatives(tmp_path, size):
    body = in_rows(
        f"h: T[{size}] = 0;for t in scan(M):;  for c in range({size}):;"
        "    h[c] = y[t] * h[c] + m[i, t] * (c + 1);"
        f"  result[i, 0] += sum(h[c] * h[c] for c in range({size}))"
    )
    assert compare_with_python(tmp_path, body) == 6
    draw = random.Random(0)
    arguments = arguments_from(draw, draw.random, [3])
    assert_differentiates(derived_ops(tmp_path, op_of(body)), arguments, draw)
