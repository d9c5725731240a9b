"""The blocks within which torch's own calls run the library's ops."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch.utils.checkpoint import _CheckpointFrame

from .decompositions import bypass_decompositions
from .loader import Library
from .tracing import Tracing, is_traced

_IsTraced = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.py_object)
_Note = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)


class Fallback(NamedTuple):
    """A kind of call that torch's own kernel has run."""

    op: str
    reason: str


class Override:
    """Drives torch/override.cpp."""

    def __init__(self, library: Library, replaced: Collection[str]) -> None:
        """`replaced` has the names of the ATen ops."""
        self._synchronize, self._glue = library.synchronize, library._glue
        self._glue.opforge_override.restype = ctypes.c_char_p
        self._glue.opforge_suspend.restype = ctypes.c_bool
        # The values of the open blocks, in any thread.
        self._fallbacks: dict[int, list[Fallback]] = {}
        self._hooks = _IsTraced(is_traced), _Note(self._note)
        self._glue.opforge_set_override_hooks(*self._hooks)
        self._tracing = Tracing(replaced, self._state)
        self._follow_into_checkpoints()
        bypass_decompositions(replaced, self._glue.opforge_is_on)

    @contextmanager
    def block(self, is_strict: bool = False) -> Iterator[list[Fallback]]:
        fallbacks: list[Fallback] = []
        self._switch(is_entering=True, is_strict=is_strict)
        try:
            self._fallbacks[id(fallbacks)] = fallbacks
            with self._suspended(False):
                yield fallbacks
        finally:
            self._fallbacks.pop(id(fallbacks), None)
            self._switch(is_entering=False, is_strict=is_strict)
        # An exception skips this, and leaves any fault for the library's next call.
        if not self._glue.opforge_open_blocks():
            self._synchronize()

    def _switch(self, is_entering: bool, is_strict: bool) -> None:
        flags = ctypes.c_bool(is_entering), ctypes.c_bool(is_strict)
        if error := self._glue.opforge_override(*flags):
            raise RuntimeError(f"cannot override torch's ops: {error.decode()}")
        self._tracing.follow(self._glue.opforge_open_blocks() > 0)

    def _state(self) -> str:
        """All that decides which ops this thread's calls reach."""
        if not self._glue.opforge_is_on():
            return ""
        return "strict" if self._glue.opforge_strict_blocks() else "on"

    def _note(self, op: bytes, reason: bytes) -> None:
        fallback = Fallback(op.decode(), reason.decode(errors="replace"))
        for listed in list(self._fallbacks.values()):
            if fallback not in listed:
                listed.append(fallback)

    @contextmanager
    def _suspended(self, is_suspended: bool) -> Iterator[None]:
        """Whether this thread's calls stay with torch, whatever blocks are open."""
        before = self._glue.opforge_suspend(ctypes.c_bool(is_suspended))
        try:
            yield
        finally:
            self._glue.opforge_suspend(ctypes.c_bool(before))

    def _follow_into_checkpoints(self) -> None:
        """Makes a checkpoint recompute with the ops that its forward pass ran.

        It matches saved tensors by their order, and our op may save other tensors than
        torch's does. torch restores autocast there, but has no hook for anyone else.
        """
        frame_class: Any = _CheckpointFrame
        create = frame_class.__init__

        def create_in_mode(
            frame: Any, recompute: Callable[..., Any], *rest: Any
        ) -> None:
            mode = self.block() if self._glue.opforge_is_on() else self._suspended(True)
            create(frame, mode(recompute), *rest)

        frame_class.__init__ = create_in_mode
