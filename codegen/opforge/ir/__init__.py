"""The typed IR that every back end and the interpreter read.

Passes import this package, and write `ir.Let` or `ir.walk`.
"""

from opforge.ir.nodes import *  # noqa: F403
from opforge.ir.visitors import *  # noqa: F403
