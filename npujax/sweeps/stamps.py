"""Digests of all that a case's result depends on. A result is kept only while they stay the same."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from npujax.diagnostics import Error
from npujax.golden.subject import plain_options
from npujax.golden.writer import versions
from npujax.runtime.graphs.options import GraphOptions
from npujax.runtime.kernels.function import KernelOptions
from npujax.sweeps import judging
from npujax.sweeps.cases import Case
from npujax.sweeps.engine import Engine
from npujax.sweeps.fingerprints import Fingerprint, digest, file_digest, fingerprint, program_digest
from npujax.sweeps.subjects import GraphSubject, KernelSubject, Subject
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
    settings, reference = engine.settings, engine.reference
    return _SETUP + digest(
        engine.subject.golden.name,
        _chosen_options(engine.subject),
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


def _chosen_options(subject: Subject) -> list[tuple[str, Any]]:
    """Leaving defaults out keeps a sweep's setup when a later release adds an option."""
    options = subject.golden.options
    usual = plain_options(GraphOptions() if isinstance(subject, GraphSubject) else KernelOptions())
    deciding = options.keys() - {*_LIMITS, "tiles_per_step"}
    chosen = sorted((name, options[name]) for name in deciding if options[name] != usual[name])
    if isinstance(subject, KernelSubject):
        chosen += sorted(subject.program.variant.constants.items())
    return chosen


def limits_of(subject: Subject) -> str:
    """The limits are no part of the setup, so that a sweep can go on under higher ones."""
    return digest([subject.golden.options.get(name) for name in _LIMITS])


def code_of(engine: Engine) -> Fingerprint:
    """Return the fingerprint of the kernel, its scheduler and the reference."""
    if isinstance(engine.subject, GraphSubject):
        program = engine.subject.program
        text = digest(program.to_mlir(), program._module.text)
        return fingerprint(text, program._options.scheduler, engine.reference)
    return fingerprint(engine.subject.program.variant.definition.source, engine.reference)


def stamps_of(engine: Engine, cases: Sequence[Case], code: str) -> Mapping[str, str]:
    """Return by name a digest of each case's row and files, the kernel's IR at its shapes, and npujax."""
    subject, outputs = engine.subject, engine.settings.outputs
    contents = functools.cache(file_digest)

    @functools.cache
    def kernel_ir(shapes: tuple[Any, ...]) -> str | None:
        assert isinstance(subject, KernelSubject)
        try:
            return program_digest(subject.facts(shapes).module)
        except Error as refusal:
            return refusal.diagnostics[0].code

    def stamp(case: Case) -> str:
        files = [each for each in case.given if isinstance(each, Path)]
        if outputs:
            files += judging.output_files(outputs, case.name)
        arrays = (each for each in case.given if isinstance(each, np.ndarray))
        is_read = isinstance(subject, KernelSubject) and case.sizes and not case.skipped
        return digest(
            case,
            [hashlib.sha256(each.tobytes()).digest() for each in arrays],
            [(path.name, contents(path)) for path in files],
            is_read and kernel_ir(tuple(size if isinstance(size, tuple) else 0 for size in case.sizes)),
            code,
            _release(),
        )

    return {case.name: stamp(case) for case in cases}


@functools.cache
def _release() -> str:
    """A checkout's version number does not change with its code."""
    return digest(versions(), [file_digest(path) for path in sorted(PACKAGE.rglob("*.py"))])
