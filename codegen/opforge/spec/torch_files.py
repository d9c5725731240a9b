"""What torch has, read from its files, since importing it takes seconds."""

from __future__ import annotations

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

# The public functions and methods, as in `torch.nn.functional.gelu`.
_PUBLIC = r"^ {8}(?:torch|Tensor)(?:\.[a-z]\w*)*?\.([a-z]\w*)(?:\.__get__)?[:,]"


@cache
def torch_names() -> frozenset[str]:
    """Its functions, tensor methods, dtypes and schema types, with no namespace."""
    return frozenset().union(
        (re.sub(r"^(special|linalg|fft)_", "", name) for name in aten_schemas()),
        _find("torch", "overrides.py", _PUBLIC),
        _find("torch", "_C/__init__.pyi", r"^(\w+): dtype\b"),
        (f"{kind}{bits}" for kind in ("int", "uint") for bits in range(1, 8)),
        _find("torchgen", "model.py", r"^    ([A-Z]\w+) = auto\(\)"),
    )


@cache
def aten_schemas() -> dict[str, list[str]]:
    """By name. Parsing all of the file's YAML would take seconds."""
    file = "packaged/ATen/native/native_functions.yaml"
    found: dict[str, list[str]] = {}
    for schema in _find("torchgen", file, r"^- func: (.*)"):
        found.setdefault(re.split(r"[.(]", schema)[0], []).append(schema)
    return found


def _find(package: str, file: str, pattern: str) -> list[str]:
    spec = find_spec(package)
    assert spec and spec.origin
    text = (Path(spec.origin).parent / file).read_text("utf-8")
    return re.findall(pattern, text, re.MULTILINE)
