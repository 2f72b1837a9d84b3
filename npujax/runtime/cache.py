"""JAX's persistent cache of compilations, for the processes that are npujax's own."""

import importlib.metadata
import os
import sys
import warnings
from pathlib import Path


def keep_compilations() -> None:
    """Use the user's folder of caches, unless JAX is told of another. This does not import JAX."""
    if importlib.metadata.version("jaxlib") in ("0.10.0", "0.10.1"):
        return  # each hit would print a long false alarm about the machine's features
    # An entry that cannot be read or written only costs a compilation.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    try:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    except RuntimeError:  # there is no home
        return
    settings = {
        "jax_compilation_cache_dir": str(caches / "npujax" / "jax"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    for name, value in settings.items():
        if name.upper() not in os.environ:
            os.environ[name.upper()] = str(value)
            if jax := sys.modules.get("jax"):
                jax.config.update(name, value)
