"""Recognises C++ that was pasted from PyTorch, so that a message can name the cause."""

from __future__ import annotations

import re

_NOT_CODE = re.compile(r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|#.*""")

# What to write instead of each piece of syntax. These are asked about code that has
# failed to parse, so a few of them may also be Python.
_SYNTAX = {
    r"\b(?:at|torch|c10|std)::|(?<=\w)::(?=[A-Za-z]\w*\()": "torch.f(x) for at::f(x)",
    r"\?": "'a if c else b' for 'c ? a : b'",
    r"&&": "'and' or '&' for '&&'",
    r"\|\|": "'or' or '|' for '||'",
    r"!(?!=)": "'not' or '~' for '!'",
    r"(?<=\w)->(?=\w)": "'.' for '->'",
    r"/\*|(?:^|(?<=;))[ \t]*//|//(?= *[A-Za-z]+ +(?!if |else |for )[A-Za-z])": (
        "a comment after '#'"
    ),
    r"(?<![\w.])\d*\.?\d+\.?(?:e-?\d+)?[fFL]\b": "a number without a suffix",
    r"\((?:double|float|int|int64_t)\) *(?=\w)|\b\w+_cast<": "a cast as f64(x)",
    r"\b(?:const|auto|double|float|int|int64_t|Tensor) +(?=\w+ *=)": (
        "an assignment without a type"
    ),
    r"\{(?=\s*$)": "a block as ':' and indented lines",
}

BRACES = "a list as [a, b]"

_METHODS = {
    r"(sym_)?sizes": "x.shape",
    r"sym_(size|numel|stride)|\w+_symint": "the name without 'sym' or 'symint'",
    r"scalar_type": "x.dtype",
    r"options": "x.new_zeros(...) or dtype=x.dtype",
    r"defined|has_value": "'x is not None'",
    r"value|to(Double|Float|Int|Long|Bool)|vec": "the value itself",
    r"value_or": "'y if x is None else x'",
}

_NAMES = {
    r"M_[A-Z0-9_]+": "pi, or the number itself",
    r"nullptr|nullopt": "None",
    r"\w+_cast": "a cast as f64(x)",
    r"handle_r_to_c|maybe_multiply|grad_input_mask|\w+_(backward|jvp|symint)": (
        "the arithmetic itself, since PyTorch's own helpers are not available"
    ),
}


def advice(instead: str) -> str:
    return f"this looks like C++, and the language has Python's syntax; write {instead}"


def syntax(code: str) -> tuple[int, int, str] | None:
    """Where the first piece of C++ syntax stands, and what to say about it."""
    bare = _NOT_CODE.sub(lambda found: " " * len(found[0]), code)
    found = [
        (*match.span(), advice(instead))
        for pattern, instead in _SYNTAX.items()
        if (match := re.search(pattern, bare, re.MULTILINE))
    ]
    return min(found, default=None)


def method(name: str) -> str | None:
    """What to say about a method that only C++ has."""
    return _explain(name, _METHODS)


def unknown_name(name: str) -> str | None:
    """What to say about a name that nothing defines, if it is likely PyTorch's."""
    return _explain(name, _NAMES)


def _explain(name: str, table: dict[str, str]) -> str | None:
    fitting = (text for pattern, text in table.items() if re.fullmatch(pattern, name))
    return next(map(advice, fitting), None)
