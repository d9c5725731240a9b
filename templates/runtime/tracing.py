"""Makes `override()` hold in what torch.compile traces, and only there.

The tracer's calls reach the library at the autograd keys, as eager ones do. It remains
to keep torch from reusing what it made of them in another state.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from .caching import tag_compile_caches
from .loader import _PACKAGE


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether it is a tracer's stand-in for a plain tensor."""
    return isinstance(tensor, FakeTensor | FunctionalTensor)


class Tracing:
    def __init__(self, replaced: Collection[str], state: Callable[[], str]) -> None:
        """`state` is empty where no block holds."""
        self._replaced, self._state = replaced, state
        self._was_open = self._is_guarding = False

    def follow(self, is_open: bool) -> None:
        """To be called whenever a block has begun or ended."""
        tag_compile_caches(_PACKAGE.name, _PACKAGE.fingerprint + self._state())
        if is_open != self._was_open:
            self._was_open = is_open
            # The dispatcher that torch uses for tracing remembers each op's kernel.
            for overload in self._overloads:
                overload._dispatch_cache.clear()
        # Importing Dynamo takes seconds, and until then nothing has been compiled.
        if not self._is_guarding and "torch._dynamo" in sys.modules:
            self._is_guarding = True
            self._guard_compiled_code()

    @cached_property
    def _overloads(self) -> list[Any]:
        names = (name + suffix for name in self._replaced for suffix in ("", "_"))
        packets = filter(None, (getattr(torch.ops.aten, name, None) for name in names))
        return [
            getattr(packet, each) for packet in packets for each in packet.overloads()
        ]

    def _guard_compiled_code(self) -> None:
        """Has Dynamo guard on the state, as it does on the grad mode."""
        from torch._dynamo.output_graph import OutputGraph
        from torch._dynamo.source import GlobalStateSource

        graph_class: Any = OutputGraph
        add_torchs = graph_class.init_ambient_guards

        def guard_state(builder: Any, guard: Any) -> None:
            test = f"override_state() == {self._state()!r}"
            names = {"override_state": self._state}
            builder.add_python_lambda_leaf_guard_to_root([test], [test], names)

        def add_guards(graph: Any) -> None:
            add_torchs(graph)
            graph.guards.add(GlobalStateSource().make_guard(guard_state))

        graph_class.init_ambient_guards = add_guards
        # What was compiled so far has no such guard.
        torch._dynamo.reset_code_caches()
