"""Frees compiled code before a long test run reaches Linux's limit on memory mappings, where XLA crashes.

XLA's CPU back end makes a few hundred mappings for each kernel, and JAX keeps them all.
"""

import gc
import sys
from pathlib import Path

_MAPPINGS = Path("/proc/self/maps")
_LIMIT = Path("/proc/sys/vm/max_map_count")
_SHARE = 0.6  # of the limit; the rest is room for the next test

QUICK_SECONDS = 0.1  # a test that ends sooner has compiled next to nothing


def free_if_near_limit() -> None:
    """Make JAX forget its compilations if they take most of the mappings. It repeats any that it needs."""
    if not _LIMIT.exists() or "jax" not in sys.modules:
        return
    if _MAPPINGS.read_bytes().count(b"\n") > _SHARE * int(_LIMIT.read_text()):
        sys.modules["jax"].clear_caches()
        gc.collect()
