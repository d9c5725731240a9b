"""C++ spellings of names, types and literals. Users' text stays text."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from functools import cache

from opforge.ir import numbers
from opforge.spec.dtypes import FLOAT8S, DType

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char
    char8_t char16_t char32_t class co_await co_return co_yield compl concept const
    const_cast consteval constexpr constinit continue decltype default delete do
    double dynamic_cast else enum explicit export extern false float for friend goto
    if inline int long mutable namespace new noexcept not not_eq nullptr operator or
    or_eq private protected public register reinterpret_cast requires return short
    signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename typeof union unsigned using
    virtual void volatile wchar_t while xor xor_eq
"""
# The macros and global types that `_RISKY` does not foresee.
_MACROS = """
    errno linux unix stdin stdout stderr math_errhandling int_vector u_int
    alloca offsetof isascii toascii issubnormal I L_ctermid L_cuserid L_tmpnam P_tmpdir
"""
_TEMPLATE_NAMES = "T at body call cpu cuda formulas of std threadIdx blockIdx"
_RESERVED = frozenset(f"{_KEYWORDS} {_MACROS} {_TEMPLATE_NAMES}".split())

# Macros and types start with a capital; these are the C library's families of others.
_RISKY = re.compile(r"[A-Z].*|.*_t|(sa|si|st|sigev|sched|cuda)_.*|cuda[A-Z].*")
# But none is as short as a size's name: N, OW or N_minus_1.
_SIZE = re.compile(r"[A-Z]{1,2}(_[a-z]\w*)?")
# Macros such as M_PI_2 and MACROS_H_ look like one of these with an ordinary suffix.
_MACRO_LIKE = re.compile(r"[A-Z][A-Z0-9]*(_[A-Z0-9]+)+")

_TYPES = {DType.f32: "float", DType.f64: "double", DType.bool: "bool"}
_CUDA_STORAGE = {
    DType.f16: "__half",
    DType.bf16: "__nv_bfloat16",
    **{dtype: f"of::Float8<of::{dtype}>" for dtype in FLOAT8S},
}


class Names:
    """Hands out identifiers that are valid, distinct and close to the wanted ones."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._next: dict[str, int] = {}

    def inner(self) -> Names:
        """For a scope whose names are free again after it."""
        return Names(self._taken)

    def fresh(self, wanted: str) -> str:
        name, base = _spellings(wanted)
        while name in self._taken:
            self._next[base] = self._next.get(base, 1) + 1
            name = f"{base}_{self._next[base]}"
        self._taken.add(name)
        return name


@cache
def _spellings(wanted: str) -> tuple[str, str]:
    """The closest identifier, and the stem of the numbered ones that follow it."""
    base = re.sub(r"[^\x00-\x7f]", lambda found: f"u{ord(found[0]):04x}", wanted)
    base = re.sub(r"[\W_]+", "_", base).strip("_") or "value"
    base = f"v{base}" if base[0].isdigit() else base
    if _MACRO_LIKE.fullmatch(base):
        return f"{base}_v", f"{base}_v"
    is_risky = _RISKY.fullmatch(base) and not _SIZE.fullmatch(base)
    return f"{base}_" if base in _RESERVED or is_risky else base, base


@cache
def type_name(dtype: DType) -> str:
    return _TYPES.get(dtype.compute) or f"{dtype.torch_name}_t"


def cuda_storage(dtype: DType) -> str:
    return _CUDA_STORAGE.get(dtype) or type_name(dtype)


def dtype_name(dtype: DType) -> str:
    return "of::boolean" if dtype is DType.bool else f"of::{dtype}"


def _float_literal(value: float, dtype: DType) -> str:
    """The shortest literal that reads back as this value, in its own precision."""
    if not math.isfinite(value):
        name = "Nan" if math.isnan(value) else "Infinity"
        return f"{'-' * (value < 0)}of::k{name}<{type_name(dtype)}>"
    return repr(value) if dtype is DType.f64 else _shortest(value.hex(), dtype)


@cache
def _shortest(exact: str, dtype: DType) -> str:
    """Takes the value as text, in which the two zeros differ."""
    value = float.fromhex(exact)
    rounded = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return f"{next(r for r in rounded if numbers.convert(r, dtype) == value)!r}f"


def constant(value: numbers.Number, dtype: DType) -> str:
    if isinstance(value, float):
        return _float_literal(value, dtype)
    return f"{type_name(dtype)}{{{literal(value)}}}" if dtype.is_int else literal(value)


def generic_constant(
    values: Sequence[numbers.Number], dtypes: Sequence[DType], scalar: str
) -> str:
    """One spelling that is exactly each value in its own type. Empty if there is none.

    The compiler rounds the double in `T(0.1)`, so none is left at run time.
    """
    widest = values[dtypes.index(max(dtypes, key=lambda dtype: dtype.bits))]
    texts = [repr(float(value)) for value in values]
    whole = int(widest) if abs(widest) < 2**24 else 0
    if set(texts) == {repr(float(whole))}:
        return f"{scalar}{{{whole}}}"
    if set(dtypes) != {DType.f32, DType.f64}:
        return ""
    if texts != [repr(numbers.convert(widest, dtype)) for dtype in dtypes]:
        return ""
    if not math.isfinite(widest):
        return _float_literal(widest, DType.f64).replace("double", scalar)
    # Compilers warn of a conversion that overflows or underflows.
    return f"{scalar}({widest!r})" if not widest or 1e-37 < abs(widest) < 1e38 else ""


def arguments(*positional: object, **named: object) -> str:
    """Each is C++ text or a number. A keyword becomes a comment: `/*cost=*/4`."""
    labelled = [("", x) for x in positional] + [(f"/*{n}=*/", named[n]) for n in named]
    return ", ".join(n + (x if isinstance(x, str) else literal(x)) for n, x in labelled)


def call(function: str, *positional: object, **named: object) -> str:
    return f"{function}({arguments(*positional, **named)})"


def braced(*items: object) -> str:
    return f"{{{arguments(*items)}}}"


def literal(value: object) -> str:
    match value:
        case None:
            return "std::nullopt"
        case bool():
            return str(value).lower()
        case int():
            return "INT64_MIN" if value == -(2**63) else str(value)
        case float():
            return _float_literal(value, DType.f64)
        case DType():
            return dtype_name(value)
        case tuple() | list():
            return braced(*map(literal, value))
    encoded = str(value).encode(errors="backslashreplace")
    escaped = re.sub(rb'["\\]|(?<=\?)\?', rb"\\\g<0>", encoded)
    printable = re.sub(rb"[^ -~]", lambda byte: b"\\%03o" % byte[0][0], escaped)
    return f'"{printable.decode()}"'
