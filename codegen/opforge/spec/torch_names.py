"""The names that torch has, read from its files, since importing it takes seconds."""

from __future__ import annotations

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

_ATEN = "packaged/ATen/native/native_functions.yaml"
_PATTERNS = (
    ("torchgen", _ATEN, r"^- func: (?:special_|linalg_|fft_)?(\w+)"),
    # The types of schemas, as in `ScalarType = auto()`.
    ("torchgen", "model.py", r"^    ([A-Z]\w+) = auto\(\)"),
    # It lists the public functions and methods, as in `torch.nn.functional.gelu`.
    (
        "torch",
        "overrides.py",
        r"^ {8}(?:torch|Tensor)(?:\.[a-z]\w*)*?\.([a-z]\w*)" r"(?:\.__get__)?[:,]",
    ),
    ("torch", "_C/__init__.pyi", r"^(\w+): dtype\b"),
)
_UNLISTED = frozenset(
    f"{kind}{bits}" for kind in ("int", "uint") for bits in range(1, 8)
)


@cache
def torch_names() -> frozenset[str]:
    """Its functions, tensor methods, dtypes and schema types, with no namespace."""
    return _UNLISTED.union(
        name
        for package, file, pattern in _PATTERNS
        for name in re.findall(pattern, _read(package, file), re.M)
    )


def _read(package: str, file: str) -> str:
    spec = find_spec(package)
    assert spec and spec.origin
    return (Path(spec.origin).parent / file).read_text("utf-8")
