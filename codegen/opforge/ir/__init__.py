"""The typed IR that every back end and the interpreter read.

Passes import this package, and write `ir.Let`, `ir.select` or `ir.walk`.
"""

# Each module builds on those before it.
# isort: off
from opforge.ir.expr import *  # noqa: F403
from opforge.ir.nodes import *  # noqa: F403
from opforge.ir.visitors import *  # noqa: F403
from opforge.ir.index_math import *  # noqa: F403
from opforge.ir.builder import *  # noqa: F403
from opforge.ir.reductions import *  # noqa: F403
