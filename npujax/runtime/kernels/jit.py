"""`pl.jit` kernels: launches that write in place, and the pure functions behind them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from npujax.diagnostics import Diagnostic, Error, did_you_mean, error
from npujax.pypto.definition import Definition, Variant
from npujax.pypto.kernel import Argument
from npujax.pypto.pipeline.marks import PipelineConfig
from npujax.pypto.source import Source
from npujax.pypto.types import is_integer
from npujax.runtime.kernels.call import by_address, needs_whole_storage
from npujax.runtime.kernels.errors import as_upstream_raises
from npujax.runtime.kernels.function import KernelFunction, KernelOptions
from npujax.runtime.kernels.launch import Launch, check_choice
from npujax.runtime.mistakes import how_to_run

_WITHOUT_EFFECT = ("name", "compile_timeout", "sanitizer", "sk_cap", "schedmode")
_CHOICES = ("tiling_key", "datatype")  # these choose a variant of a kernel, in the order of its brackets

# Launch syntax has no place for options, so `npujax run` and `pytest --npujax` put theirs here.
_launch_options = [KernelOptions()]
_launch_checks: list[bool | None] = [None]


@contextlib.contextmanager
def launching_with(*, check: bool | None = None, **options: Any) -> Iterator[KernelOptions]:
    _launch_options.append(_launch_options[-1].updated(**options))
    _launch_checks.append(_launch_checks[-1] if check is None else check)
    try:
        yield _launch_options[-1]
    finally:
        _launch_options.pop()
        _launch_checks.pop()


class Kernel:
    """An outer kernel. `kernel[stream, block_dim](...)` runs it, and writes into its arguments."""

    def __init__(self, function: Callable[..., Any], check: bool | None, **definition: Any) -> None:
        functools.update_wrapper(self, function)
        if isinstance(function, Kernel):  # one `pl.jit` on top of another
            self.definition: Definition = function.definition.under(**definition)
            self._check: bool | None = function._check if check is None else check
        else:
            self.definition = Definition(Source.capturing(function), **definition)
            self._check = check
            self._plain = function
        self._variant = functools.cache(self.definition.variant)
        self._passed: dict[tuple[Variant, KernelOptions], set[tuple[Argument, ...]]] = {}

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        if self.definition.is_host_code:
            return self._plain(*arguments, **named)
        return self[1].start(arguments, named)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """Bind host code as a method, as a test in a class needs. A true kernel stays as it is."""
        is_method = instance is not None and self.definition.is_host_code
        return self._plain.__get__(instance, owner) if is_method else self

    def __getitem__(self, launch: Any) -> Launch:
        with as_upstream_raises():
            return self._launch(launch)

    def _launch(self, launch: Any) -> Launch:
        if not isinstance(launch, tuple) or len(launch) < 2:
            launch = (None, launch)
        stream, blocks, *choices = launch
        definition = self.definition
        definition.check_options()
        wanted = [name for name in _CHOICES if getattr(definition, name)]
        is_stream = stream is None or hasattr(stream, "synchronize")
        if not is_stream or blocks is None or len(choices) != len(wanted):
            brackets = ", ".join(["stream", "block_dim", *wanted])
            message = f"launch {definition.source.name} as [{brackets}](...)"
            raise error("launch", message, definition.at, help="the stream may be None")
        function = self._function(_launch_options[-1], blocks, **dict(zip(wanted, choices, strict=True)))
        check = self._check if _launch_checks[-1] is None else _launch_checks[-1]
        passed = self._passed.setdefault((function.variant, function.options), set())
        return Launch(function, check, passed)

    def _function(
        self, options: KernelOptions, blocks: Any, tiling_key: Any = None, datatype: Any = None
    ) -> KernelFunction:
        choices = []
        for name, given in (("tiling_key", tiling_key), ("datatype", datatype)):
            if not isinstance(given, Mapping | None) or not all(v.__hash__ for v in (given or {}).values()):
                raise error(
                    "usage", f"{name} must be a dict of single values, not {given!r}", self.definition.at
                )
            choices.append(tuple((given or {}).items()))
        if not is_integer(blocks) or blocks < 1:
            raise error("launch", f"block_dim must be a positive integer, not {blocks!r}", self.definition.at)
        return _function(self._variant(*choices), options, int(blocks))


@functools.lru_cache(maxsize=16)
def _function(variant: Variant, options: KernelOptions, blocks: int) -> KernelFunction:
    """Return the same function to each launch, since a function remembers its calls."""
    return KernelFunction(variant, dataclasses.replace(options, block_dim=blocks))


def as_function(
    kernel: Kernel,
    block_dim: int = 1,
    *,
    tiling_key: Mapping[str, int] | None = None,
    datatype: Mapping[str, Any] | None = None,
    **options: Any,
) -> KernelFunction:
    """Make a pure function of a `pl.jit` kernel, for use under `jax.jit`, `vmap`, `grad` and `jvp`.

    It takes the kernel's arguments, changes none, and returns `{name: final value}` for each tensor that the
    kernel may write. Each argument is a memory of its own, even if one array is passed twice.
    """
    if not isinstance(kernel, Kernel):
        message = f"expected a kernel decorated with @pl.jit, not {type(kernel).__name__}"
        raise error("usage", message, help=how_to_run(kernel))
    return kernel._function(KernelOptions().updated(**options), block_dim, tiling_key, datatype)


def check_launch(kernel: Kernel | Launch, arguments: Sequence[Any], **options: Any) -> list[Diagnostic]:
    """Return the findings of `npujax.check` for a kernel that sees memory as a launch does, by address."""
    if isinstance(kernel, Kernel):
        choices = {name: options.pop(name, None) for name in _CHOICES}
        checked = _launch_options[-1].updated(**options)
        try:
            function = kernel._function(checked, checked.blocks, **choices)
        except Error as refusal:
            if refusal.diagnostics[0].code == "usage":
                raise
            return refusal.diagnostics  # about the decorator or an annotation
    else:
        function = kernel.function.with_options(**options)
    values = function.describe(arguments)
    found = function.check_call(by_address(values))
    if needs_whole_storage(values, found):
        return function.check_call(by_address(values, whole_storage=True))
    return found


def jit(
    function: Callable[..., Any] | None = None,
    *,
    arch: Any = None,
    auto_mutex: bool = True,
    tiling_key: type | None = None,
    datatype: Mapping[str, str] | None = None,
    mode: str | None = None,
    max_threads: int | None = None,
    pipeline: PipelineConfig | None = None,
    check: bool | None = None,
    **others: Any,
) -> Any:
    """Define an outer kernel. The names that it uses are captured now, and its body is read at first use.

    Its first launch with each set of shapes is checked. `check=True` checks every launch, and `False` none.
    """
    for name in others:
        if name not in _WITHOUT_EFFECT:
            known = ("arch", "auto_mutex", "pipeline", "tiling_key", "datatype", "check", *_WITHOUT_EFFECT)
            raise error("usage", f"pl.jit has no option {name}", help=did_you_mean(name, known))
    if not isinstance(tiling_key, type | None) or not isinstance(datatype, Mapping | None):
        raise error("usage", "tiling_key must be a class of TilingKeyField attributes, and datatype a dict")
    if not isinstance(pipeline, PipelineConfig | None):
        raise error("usage", f"pipeline must be a pl.pipeline.PipelineConfig, not {pipeline!r}")
    # These are refused at the launch, so that the other kernels of the file still run.
    asked = {f'mode="{mode}"': mode and mode != "simd", "max_threads": max_threads}
    unsupported = tuple(option for option, value in asked.items() if value)
    define = functools.partial(
        Kernel,
        check=check_choice(check),
        arch=arch,
        auto_mutex=auto_mutex,
        pipeline=pipeline,
        tiling_key=tiling_key,
        datatype=datatype or {},
        unsupported=unsupported,
    )
    return define if function is None else define(function)
