"""Built-ins that only schedules use, once a value stands for many elements."""

from opforge.lang.builtins import Builtin, Domain, runtime_function

ANY = Builtin("any", 1, Domain.BITS, bool, runtime_function("any", 1))
"""Whether a mask holds for some element."""

GATE = Builtin("gate", 2, Domain.ANY, lambda mask, x: x, runtime_function("gate", 2))
"""Its second operand, through which derivatives flow only where the mask holds."""
