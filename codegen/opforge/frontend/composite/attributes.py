"""`a.b`, for tensors and for torch's modules."""

from __future__ import annotations

from opforge.frontend.composite import calls, ir, objects, subscripts, types
from opforge.frontend.composite.context import TorchName, Value
from opforge.frontend.composite.conversions import Converter, mismatch
from opforge.frontend.composite.records import TYPES, Owner
from opforge.frontend.values import LoweringError
from opforge.ir.builtins import CONSTANTS

_MODULES = {owner.value: owner for owner in Owner if owner is not Owner.TENSOR}
_MODULES["torch.functional"] = Owner.TORCH
_PROPERTIES: dict[str, tuple[str, types.Type]] = {
    "shape": ("{0}.sym_sizes().vec()", types.ListOf(types.SYMINT)),
    "ndim": ("{0}.dim()", types.INT),
    "dtype": ("{0}.scalar_type()", types.DTYPE),
    "device": ("{0}.device()", types.DEVICE),
    "layout": ("{0}.options().layout()", types.Base.LAYOUT),
    "is_cuda": ("{0}.device().is_cuda()", types.BOOL),
    "is_cpu": ("{0}.device().is_cpu()", types.BOOL),
}
_TRANSPOSES = {"T": "{0}.numpy_T()", "mT": "{0}.mT()"}
_FIELDS = ("values", "indices")


def attribute(converter: Converter, base: Value, name: str) -> Value:
    if isinstance(base, TorchName) and not base.overloads:
        return _in_torch(base.owner, name)
    if not isinstance(base, ir.Expr):
        raise LoweringError("a function has no attributes")
    if base.type is types.DTYPE and name == "is_floating_point":
        return ir.call("at::isFloatingType({0})", types.BOOL, base)
    if base.type == TYPES["TwoTensors"] and name in _FIELDS:
        return subscripts.item(converter, base, ir.constant(_FIELDS.index(name)))
    if isinstance(base.type, types.Sequence):
        raise LoweringError(
            "a list has only append, extend and insert, each as a statement "
            "and on a name, as in rows.append(row)"
        )
    if base.type not in types.TENSORS:
        raise mismatch(base.type, f"a tensor before '.{name}'")
    if name in _PROPERTIES:
        return ir.call(*_PROPERTIES[name], base)
    if name in _TRANSPOSES:
        return converter.call(_TRANSPOSES[name], types.TENSOR, base)
    return TorchName(Owner.TENSOR, calls.overloads(Owner.TENSOR, name), base)


def _in_torch(owner: Owner, name: str) -> Value:
    if module := _MODULES.get(f"{owner.value}.{name}"):
        return TorchName(module)
    if owner is Owner.NN:
        raise LoweringError("of torch.nn, only torch.nn.functional can be used here")
    if name in CONSTANTS:
        return ir.constant(CONSTANTS[name])
    return objects.named(name) or TorchName(owner, calls.overloads(owner, name))
