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
        text = kernel.read_text()
        if stages := re.search(r'#include "(.*-stages.h)"', text):
            text = kernel.with_name(stages[1]).read_text()
        headers = re.findall(r"(?m)^#include .*\n", text)
        by_headers["".join(headers)].append(kernel)
    assert by_headers
    files = []
    for headers, group in by_headers.items():
        files.append(folder / f"joined{len(files)}{group[0].suffix}")
        files[-1].write_text(
            headers
            + "".join(
                f'namespace of_{_space(kernel)} {{\n#include "{kernel}"\n}}\n'
                for kernel in group
            )
        )
    return files


def _space(kernel):
    """The parts of a large kernel share their stages, and so a namespace."""
    return re.sub(r"\W", "_", re.sub(r"-\d+$", "", kernel.stem))
