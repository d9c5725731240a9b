"""Loads a package's binaries, and registers its ops."""

from __future__ import annotations

import ctypes
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from torch._C._dynamo.eval_frame import set_eval_frame

from . import finder, toolchain
from .names import overload_named
from .package import Package

_PACKAGE = Package(Path(__file__).resolve().parent.parent)

# See torch/functions.cpp.
_Reply = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p)
_Function = ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int
_Compile = ctypes.CFUNCTYPE(ctypes.c_bool, *_Function, _Reply, ctypes.c_void_p)


def _text_function(function: Any) -> Callable[..., bytes]:
    function.restype = ctypes.c_char_p
    return cast(Callable[..., bytes], function)


def _warn(message: bytes) -> bool:
    """Issues a warning for C++, and says whether it must become an error."""
    try:
        warnings.warn(message.decode(), UserWarning, stacklevel=3)
    except UserWarning:
        return True
    return False


def _register_fake(qualified: str) -> None:
    """Gives an op's fake results a new symbol for each length that depends on data."""
    with_lengths = overload_named(qualified, "_opforge_lengths_")

    def fake(*args: Any, **kwargs: Any) -> Any:
        _, count = with_lengths(*args, **kwargs, _opforge_lengths=[])
        lengths = [torch.library.get_ctx().new_dynamic_size() for _ in range(count)]
        results, _ = with_lengths(*args, **kwargs, _opforge_lengths=lengths)
        return results[0] if len(results) == 1 else tuple(results)

    # A reloaded package comes here again.
    torch.library.register_fake(qualified, fake, allow_override=True)


class Library:
    """The loaded binaries, whose ops are registered."""

    def __init__(self) -> None:
        self._capability = toolchain.capability()
        binaries = self._binaries = finder.find(_PACKAGE, self._capability)
        glue = self._glue = ctypes.CDLL(str(binaries.glue))
        if error := _text_function(glue.opforge_definition_error)():
            raise ImportError(
                f"{_PACKAGE.name} cannot register its ops: {error.decode()}"
            )
        if binaries.is_on_demand:
            self._compile = _Compile(self._compile_function)
            glue.opforge_set_compile(self._compile)
        glue.opforge_explain_no_cuda(os.fsencode(binaries.why_no_cuda()))
        for name in _text_function(glue.opforge_ops_with_unknowns)().decode().split():
            _register_fake(name)
        self._warn = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p)(_warn)
        glue.opforge_set_warn(self._warn)
        self._notify = ctypes.CFUNCTYPE(ctypes.c_bool)(self._register_shardings)
        glue.opforge_set_notify(self._notify)
        self._is_exporting = ctypes.CFUNCTYPE(ctypes.c_bool)(
            torch.compiler.is_exporting
        )
        glue.opforge_set_is_exporting(self._is_exporting)
        self._take_fault = _text_function(glue.opforge_take_fault)

    def _compile_function(
        self,
        folder: bytes,
        name: bytes,
        variant: int,
        reply: Callable[..., None],
        place: int,
    ) -> bool:
        """Replies with a binary's path, or why there is none. Any thread may ask."""
        # The call may come from a function that torch.compile is watching.
        watcher = set_eval_frame(None)
        try:
            wanted = folder.decode(), name.decode(), variant, self._capability
            reply(place, os.fsencode(self._binaries.function(*wanted)))
            return True
        except BaseException as error:  # ctypes would swallow it, even Ctrl-C.
            reply(place, (str(error) or repr(error)).encode(errors="replace"))
            return False
        finally:
            set_eval_frame(watcher)

    def _register_shardings(self) -> bool:
        """Says whether it has. There is no need until DTensor may be in use."""
        if "torch.distributed.tensor" not in sys.modules:
            return False
        if not torch.distributed.is_initialized():
            return False
        from . import sharding

        lines = _text_function(self._glue.opforge_define_cuts)().decode().splitlines()
        for line in lines:
            sharding.register(*line.split())
        return True

    def synchronize(self) -> None:
        if fault := self._take_fault():
            raise RuntimeError(fault.decode())
