"""A `ScalarType` that scalar code reads is static, with torch's names as its values."""

from __future__ import annotations

import re
from dataclasses import replace

from opforge.spec.declarations import Op, Static
from opforge.spec.dtypes import DType
from opforge.spec.schema import Kind
from opforge.spec.text import Text

_NOT_CODE = re.compile(r""""[^"\n]*"|'[^'\n]*'|#.*""")


def mentions(body: Text, name: str) -> bool:
    return bool(re.search(rf"(?<![.\w]){name}\b", _NOT_CODE.sub("", body.value)))


def with_static_dtypes(op: Op) -> Op:
    """Unless `static` lists them, its choices are the op's dtypes and its default."""
    listed = {static.name for static in op.statics}
    own = {dtype.torch_name for variable in op.types for dtype in variable.dtypes}
    every = [dtype.torch_name for dtype in DType]
    implied = (
        Static(a.name, tuple(d for d in every if d in {*own, a.default}), False, a.span)
        for a in op.schema.arguments
        if a.kind is Kind.DTYPE and a.name not in listed and mentions(op.body, a.name)
    )
    return replace(op, statics=(*op.statics, *implied))
