"""Joins a package's kernels into a few files, for checks that only compile them.

A compiler spends longer on the runtime's headers than on most kernels.
"""

import os
import random
import re
from collections import defaultdict

VARIANT = re.compile(r"OF_VARIANT\(\s*\d+,\s*(\w+)(?:<[^>]*>)?\)")


def join_kernels(package, kernels, folder):
    """Writes a file for each set of headers, beside a link to the runtime.

    Each of the library's templates is compiled for only one choice of its dtypes,
    unless OPFORGE_TEST_KERNELS is set.
    """
    is_sampled = package.name == "opforge_ops" and not os.getenv("OPFORGE_TEST_KERNELS")
    (folder / "runtime").symlink_to(package / "_runtime")
    (folder / "kernels").mkdir()
    by_headers = defaultdict(list)
    for kernel in sorted(kernels):
        text, copy = kernel.read_text(), folder / "kernels" / kernel.name
        copy.write_text(_sampled(text) if is_sampled else text)
        if stages := re.search(r'#include "(.*-stages.h)"', text):
            text = kernel.with_name(stages[1]).read_text()
            copy.with_name(stages[1]).write_text(text)
        headers = re.findall(r"(?m)^#include .*\n", text)
        by_headers["".join(headers)].append(copy)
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


def _sampled(text):
    entries = defaultdict(list)
    for entry in VARIANT.finditer(text):
        entries[entry[1]].append(entry[0])
    kept = {random.Random(name).choice(own) for name, own in entries.items()}
    return VARIANT.sub(lambda entry: entry[0] if entry[0] in kept else "nullptr", text)


def _space(kernel):
    """The parts of a large kernel share their stages, and so a namespace."""
    return re.sub(r"\W", "_", re.sub(r"-\d+$", "", kernel.stem))
