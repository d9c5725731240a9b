"""The multiplication and division of the chain rule, which users cannot call.

Note [Strong zeros]
In the chain rule, zero times anything is zero, even times an infinity or NaN. In
`sqrt(max(x, 0))` at -1, the slope of `max` is 0 and that of `sqrt` is infinite, and the
derivative is 0. One mode meets the zero first and the other meets it last, so it counts
as either factor. These products are built-ins and not selects, since their own
derivative by a factor that happens to be zero is the other factor.
"""

from __future__ import annotations

import math
from dataclasses import replace

from opforge.ir import builtins, numbers

STRONG_MULTIPLY = replace(
    builtins.MULTIPLY,
    name="strong_multiply",
    reference=lambda a, b: 0.0 if a == 0 or b == 0 else a * b,
    spellings=builtins.runtime_function("strong_multiply", 2),
)
STRONG_DIVIDE = replace(
    builtins.DIVIDE,
    name="strong_divide",
    reference=lambda a, b: 0.0 if a == 0 or math.isinf(b) else numbers.divide(a, b),
    spellings=builtins.runtime_function("strong_divide", 2),
)
STRONG = {builtins.MULTIPLY: STRONG_MULTIPLY, builtins.DIVIDE: STRONG_DIVIDE}
"""The strong version of each ordinary operator."""
