"""Checks the public form of an op that draws random numbers.

The other checks call its keyed forms, and give each element of a pointwise op a key of
its own. Here the key comes from torch's generator, and an element has its position.
"""

from __future__ import annotations

import torch

from opforge.spec.declarations import AXES, KEY
from opforge.testing.checks import reports, values
from opforge.testing.generate import samples
from opforge.testing.generate.arguments import Profile
from opforge.testing.generate.search import evaluated
from opforge.testing.op_under_test import Typing
from opforge.testing.outcomes import Inapplicable, Invalid
from opforge.testing.tensors import LAYOUTS, copied, leaves

# kKeys in runtime/torch/keyed.cpp.
_KEYS = 1 << 62


def check_draws(typing: Typing, device: str) -> None:
    subject, every, compared = typing.subject, samples.of(typing), 0
    chosen = [*every.typical[:2], *every.of(Profile.TAIL, Profile.BROADCAST)]
    for seed, model in enumerate(chosen):
        public = {n: v for n, v in model.arguments.items() if n not in (KEY, AXES)}
        torch.manual_seed(seed)
        hidden: dict[str, object] = {KEY: torch.randint(_KEYS, (), device=device).cpu()}
        if subject.is_pointwise:
            hidden[AXES] = max(tensor.dim() for tensor in leaves(public))
        try:
            sample = evaluated(model.recipe, public | hidden)
        except Invalid:  # A check may fail for these numbers.
            continue
        for layout in LAYOUTS:
            arguments = copied(public, device, layout)
            torch.manual_seed(seed)
            with reports.guarded(subject, arguments):
                results = subject.call(arguments)
            name = subject.op.name
            compared += values.agrees(sample, arguments, results, layout.__name__, name)
    if not compared:
        raise Inapplicable("no call was valid for the keys that were drawn")
