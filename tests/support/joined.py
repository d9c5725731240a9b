"""Joins a package's kernels into a few files, for checks that only compile them.

A compiler spends longer on the runtime's headers than on most kernels.
"""

import re
from collections import defaultdict


def join_kernels(package, kernels, folder):
    """Writes a file for each set of headers, beside a link to the runtime."""
    (folder / "runtime").symlink_to(package / "_runtime")
    by_headers = defaultdict(list)
    for kernel in sorted(kernels):
        headers = re.findall(r"(?m)^#include .*\n", kernel.read_text())
        by_headers["".join(headers)].append(kernel)
    assert by_headers
    files = []
    for headers, group in by_headers.items():
        files.append(folder / f"joined{len(files)}{group[0].suffix}")
        files[-1].write_text(
            headers
            + "".join(
                f'namespace file{number} {{\n#include "{kernel}"\n}}\n'
                for number, kernel in enumerate(group)
            )
        )
    return files
