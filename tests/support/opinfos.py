"""torch's own descriptions of its ops, which take seconds to load."""

from functools import cache


@cache
def infos_by_name():
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db}
