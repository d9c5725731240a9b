"""Keeps torch.compile from serving what it compiled for another build of a library.

torch's caches know an op by its name alone, but what they store depends on the op's
composite body, formulas and shapes. So the library's fingerprint joins their key.
"""

from __future__ import annotations

import hashlib
from typing import Any

import torch


def tag_compile_caches(library: str, fingerprint: str) -> None:
    """Makes `cache_key_tag` read as the user's own tag and a digest of the libraries.

    Setting the tag would not do: that holds for one thread, and only until the user
    sets another. A property of the config's class, which no other config has, adds the
    digest to whatever is set when torch reads it.
    """
    config_class: Any = type(torch.compiler.config)
    # Each library has a copy of this module, so they share their record through torch.
    loaded = getattr(config_class, "_opforge_fingerprints", {}) | {library: fingerprint}
    config_class._opforge_fingerprints = loaded
    # The tag becomes part of a file's name, so it must be short.
    digest = hashlib.sha256(repr(sorted(loaded.items())).encode()).hexdigest()[:16]
    config_class.cache_key_tag = property(
        lambda config: f"{config.__getattr__('cache_key_tag')}+opforge-{digest}"
    )
