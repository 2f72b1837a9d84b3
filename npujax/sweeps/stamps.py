"""Digests of all that a case's result depends on. A result is kept only while they stay the same."""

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
from npujax.sweeps.engine import Engine
from npujax.sweeps.fingerprints import Fingerprint, digest, file_digest, fingerprint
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


def setup_of(engine: Engine, choices: str) -> str:
    """Return what tells this sweep from another: names and options, but no code, which may be edited."""
    settings = engine.settings
    reference = engine.reference
    return _SETUP + digest(
        engine.batcher.runnable.name,
        _chosen_options(engine.batcher),
        getattr(reference, "__name__", type(reference).__name__),
        choices,
        settings.standard and (settings.standard.name, sorted(settings.standard.overrides.items())),
        settings.strict,
        settings.unordered,
        bool(settings.outputs),
        settings.goldens and settings.golden_format,
    )


def is_other_setup(stored: str, setup: str) -> bool:
    return stored.startswith(_SETUP) and stored != setup


def _chosen_options(batcher: Batcher) -> list[tuple[str, Any]]:
    """Return what the user chose. Leaving defaults out keeps a setup when a later release adds an option."""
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


def code_of(engine: Engine) -> Fingerprint:
    """Return the fingerprint of the kernel, its scheduler and the reference."""
    return fingerprint(*engine.batcher.code(), engine.reference)


def stamps_of(engine: Engine, cases: Sequence[Case], code: str) -> Mapping[str, str]:
    """Return by name a digest of each case's row and files, the kernel's IR at its shapes, and npujax."""
    outputs = engine.settings.outputs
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
            engine.batcher.code_digest_at(case.sizes) if has_sizes else None,
            code,
            _release(),
        )

    return {case.name: stamp(case) for case in cases}


@functools.cache
def _release() -> str:
    """Return a digest of npujax itself. A checkout's version number does not change with its code."""
    return digest(versions(), [file_digest(path) for path in sorted(PACKAGE.rglob("*.py"))])
