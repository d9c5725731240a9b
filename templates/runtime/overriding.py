"""The blocks within which torch's own calls run the library's ops."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.checkpoint import _CheckpointFrame

from .loader import Library


class Override:
    """Drives torch/override.cpp."""

    def __init__(self, library: Library) -> None:
        self._synchronize, self._glue = library.synchronize, library._glue
        self._glue.opforge_override.restype = ctypes.c_char_p
        self._glue.opforge_suspend.restype = ctypes.c_bool
        self._follow_into_checkpoints()

    @contextmanager
    def block(self) -> Iterator[None]:
        if error := self._glue.opforge_override(ctypes.c_bool(True)):
            raise RuntimeError(f"cannot override torch's ops: {error.decode()}")
        try:
            with self._suspended(False):
                yield
        finally:
            self._glue.opforge_override(ctypes.c_bool(False))
        # An exception skips this, and leaves any fault for the library's next call.
        if not self._glue.opforge_open_blocks():
            self._synchronize()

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
