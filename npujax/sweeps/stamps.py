"""Digests of what a case's result depends on. A stored result is kept only while they stay the same.

The *setup* identifies a whole sweep by its names and options. A folder that holds another setup is refused. A
*stamp* covers one case's data and the code. A case whose stamp has changed is simply run again.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from npujax.golden.writer import versions
from npujax.runtime.runnable import plain_options
from npujax.sweeps import judging
from npujax.sweeps.batcher import Batcher
from npujax.sweeps.cases import Case
from npujax.sweeps.fingerprints import Fingerprint, digest, file_digest, fingerprint
from npujax.sweeps.harness import Harness
from npujax.sweeps.user_files import PACKAGE

_LIMITS = (  # these decide whether a case runs to its end, and never what it computes
    "max_bytes",
    "max_file_bytes",
    "max_constant_bytes",
    "max_ops",
    "max_nesting",
    "max_steps",
    "max_gradient_steps",
)
_SETUP = "of "  # marks a setup that leaves the code out; the first release hashed the two together


def setup_of(harness: Harness, choices: str) -> str:
    """Return what tells this sweep from another: names and options, but no code, which may be edited."""
    settings = harness.settings
    reference = harness.reference
    return _SETUP + digest(
        harness.batcher.runnable.name,
        _chosen_options(harness.batcher),
        getattr(reference, "__name__", type(reference).__name__),
        choices,
        settings.standard and (settings.standard.name, sorted(settings.standard.overrides.items())),
        settings.strict,
        settings.unordered,
        bool(settings.device_outputs),
        settings.golden_folder and settings.golden_format,
    )


def is_other_setup(stored: str, setup: str) -> bool:
    """Whether a stored setup is known to differ. The first release's setups cannot be compared."""
    return stored.startswith(_SETUP) and stored != setup


def _chosen_options(batcher: Batcher) -> list[tuple[str, Any]]:
    """Return the options and constants that the user set, and that can change a result.

    Defaults are left out, so that a stored setup still matches when a later release adds an option.
    """
    given = batcher.runnable.options
    options = plain_options(given)
    defaults = plain_options(type(given)())
    deciding = options.keys() - {*_LIMITS, "tiles_per_step"}
    chosen = sorted((name, options[name]) for name in deciding if options[name] != defaults[name])
    return chosen + sorted(batcher.constants().items())


def limits_of(batcher: Batcher) -> str:
    """Return a digest of the limits. The setup leaves them out, so a sweep can go on under higher ones."""
    options = plain_options(batcher.runnable.options)
    return digest([options.get(name) for name in _LIMITS])


def code_of(harness: Harness) -> Fingerprint:
    """Return the fingerprint of the kernel, its scheduler and the reference."""
    return fingerprint(*harness.batcher.code(), harness.reference)


def stamps_of(harness: Harness, cases: Sequence[Case], code: str) -> Mapping[str, str]:
    """Return each case's stamp by its name.

    It covers the case and its files, the kernel's IR at its shapes, npujax itself, and the user's code, whose
    digest is `code`.
    """
    outputs = harness.settings.device_outputs
    contents = functools.cache(file_digest)

    def stamp(case: Case) -> str:
        files = [each for each in case.given if isinstance(each, Path)]
        if outputs:
            files += judging.output_files(outputs, case.name)
        arrays = (each for each in case.given if isinstance(each, np.ndarray))
        has_sizes = case.sizes and not case.skipped
        return digest(
            case,
            [hashlib.sha256(each.tobytes()).digest() for each in arrays],
            [(path.name, contents(path)) for path in files],
            harness.batcher.code_digest_at(case.sizes) if has_sizes else None,
            code,
            _release(),
        )

    return {case.name: stamp(case) for case in cases}


@functools.cache
def _release() -> str:
    """Return a digest of npujax itself. A checkout's version number does not change with its code."""
    return digest(versions(), [file_digest(path) for path in sorted(PACKAGE.rglob("*.py"))])
