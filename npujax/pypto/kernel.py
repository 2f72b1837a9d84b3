"""Reads an outer kernel for one choice of shapes and compile-time constants, once for each kind of core."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from npujax.diagnostics import Diagnostic, Error, warning
from npujax.kernel import ir
from npujax.kernel.passes.linking import link
from npujax.options import Options
from npujax.pypto.aggregates import Tiling
from npujax.pypto.builder import Builder
from npujax.pypto.cores import SECTIONS, block_cores
from npujax.pypto.host_launch import HostLaunch, read_host_launch
from npujax.pypto.inlining import FunctionReader
from npujax.pypto.null_pointers import with_null_faults
from npujax.pypto.parameters import Argument, Declaration, ir_parameters, pointer_or_tensor
from npujax.pypto.pipeline.marks import PipelineConfig
from npujax.pypto.pipeline.schedule import pipelined
from npujax.pypto.source import Source
from npujax.pypto.statements import UnforeseenSection
from npujax.pypto.vf.reach import Reach
from npujax.targets import CoreKind

_Cores = tuple[CoreKind, ...]


class _Reading(NamedTuple):
    """The source as it is read for blocks of certain cores."""

    builders: list[Builder]  # one for each kind of core
    failures: list[Error | UnforeseenSection]  # of the builders that did not get to the end

    @property
    def sections(self) -> set[CoreKind]:
        return {kind for build in self.builders for kind in build.sections_met}


def read_kernel(
    source: Source,
    constants: dict[str, Any],
    declared: tuple[Declaration, ...],
    arguments: tuple[Argument, ...],
    auto_mutex: bool,
    pipeline: PipelineConfig | None,
    limits: Options,
    reach: Reach = Reach.TILE,
    host_launch: HostLaunch | None = None,
) -> ir.Module:
    """Return the IR of an outer kernel for these constants and arguments."""
    parameters = ir_parameters(declared, arguments)
    bound = list(zip(declared, arguments, parameters, strict=True))

    @functools.cache
    def read_for(cores: _Cores) -> _Reading:
        kinds = dict.fromkeys(cores)
        builders = [Builder(source.at, auto_mutex, limits, kind, cores, reach) for kind in kinds]
        failures: list[Error | UnforeseenSection] = []
        for build in builders:
            if build is not builders[0]:
                build.earlier_tiles = builders[0].tiles
                build.auto_ranges = builders[0].auto_ranges
            try:
                _read_program(FunctionReader(build, source, constants), bound, host_launch)
            except (Error, UnforeseenSection) as failure:
                failures.append(failure)
        return _Reading(builders, failures)

    named = {kind for name, kind in SECTIONS.items() if name in source.names_used}
    reading = _for_its_sections(read_for, block_cores(named))
    if reading.failures:
        raise reading.failures[0]
    return _module(source, parameters, reading.builders, pipeline)


def _for_its_sections(read_for: Callable[[_Cores], _Reading], guess: _Cores) -> _Reading:
    """Return the reading for the cores that the kernel's sections need.

    Only a reading finds the sections of helpers, and shows which ones a constant condition leaves out. And a
    wrong guess may cause a refusal, as of a `move` to a vector core that is not taken to be there.
    """
    first = read_for(guess)
    if not first.failures and block_cores(first.sections) == guess:
        return first
    mixed = read_for(block_cores(list(CoreKind)))  # each kind of core gets past the other's sections
    cores = block_cores(first.sections | mixed.sections)
    reading = read_for(cores)
    return reading if reading.sections <= set(cores) else mixed


def _read_program(
    reader: FunctionReader,
    parameters: Iterable[tuple[Declaration, Argument, ir.Parameter]],
    host_launch: HostLaunch | None,
) -> None:
    build = reader.build
    for declaration, argument, parameter in parameters:
        value: Any = parameter.holds
        if isinstance(value, ir.Allocation):
            value = pointer_or_tensor(build, declaration, value, argument)
        struct, _, field = parameter.name.rpartition(".")
        if struct:
            reader.names.setdefault(struct, Tiling({})).fields[field] = value
            build.read_only.add(parameter.name)
        else:
            reader.names[parameter.name] = value
    if host_launch:
        read_host_launch(reader, host_launch)
    else:
        reader.read()


def _module(
    source: Source,
    parameters: tuple[ir.Parameter, ...],
    builders: list[Builder],
    pipeline: PipelineConfig | None,
) -> ir.Module:
    first = builders[0]
    programs = {build.core: (*build.prologue, *build.statements) for build in builders}
    if any(0 in parameter.shape for parameter in parameters):
        programs = {core: with_null_faults(body) for core, body in programs.items()}
    tiles = dict.fromkeys(tile for build in builders for tile in build.tiles)
    warnings = dict.fromkeys(found for build in builders for found in build.warnings)
    if pipeline:
        groups = [group for build in builders for group in build.shared_groups]
        programs, about_pipeline = pipelined(programs, groups, pipeline, source.at)
        warnings |= dict.fromkeys(about_pipeline)
    return ir.Module(
        source.name,
        source.at,
        parameters,
        tuple(tiles),
        link(programs, source.at),
        tuple(first.auto_ranges),
        (*warnings, *_changed_constants(source)),
        first.cores,
    )


def _changed_constants(source: Source) -> list[Diagnostic]:
    """Return a warning for each captured object that changed after the kernel was defined.

    PyPTO copies the variables but not what they refer to, so a card may see the newer contents.
    """
    hint = "a card may use the new contents; give it its final value before the definition"
    messages = (
        f"{name} changed between the definition of {source.name} and its first use; the old contents are used"
        for name in source.changed_names
    )
    return [warning("changed-constant", message, source.at, help=hint) for message in messages]
