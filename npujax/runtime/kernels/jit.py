"""`pl.jit` kernels: launches that write in place, and the pure functions behind them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from npujax.diagnostics import Diagnostic, Error, did_you_mean, error
from npujax.pypto.definition import Choices, Definition, Variant
from npujax.pypto.parameters import Argument
from npujax.pypto.pipeline.marks import PipelineConfig
from npujax.pypto.simt_calls import MAX_THREADS
from npujax.pypto.source import Source
from npujax.pypto.tiling_keys import check_schema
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
            self.check: bool | None = function.check if check is None else check
        else:
            self.definition = Definition(Source.capturing(function), **definition)
            self.check = check
            self._plain = function
        self._variant = functools.cache(self.definition.variant)
        self._passed: dict[tuple[Variant, KernelOptions], set[tuple[Argument, ...]]] = {}

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        if self.definition.is_host_code:
            return self._plain(*arguments, **named)
        if self.definition.max_threads:
            return self[()]  # which says what the brackets need
        return self[1].start(arguments, named)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """Bind host code as a method, as a test in a class needs. A true kernel stays as it is."""
        is_method = instance is not None and self.definition.is_host_code
        return self._plain.__get__(instance, owner) if is_method else self

    def __getitem__(self, launch: Any) -> Launch:
        with as_upstream_raises():
            return self._launch(launch)

    def _launch(self, launch: Any) -> Launch:
        function = self._on_grid(launch) if self.definition.max_threads else self._on_cores(launch)
        check = self.check if _launch_checks[-1] is None else _launch_checks[-1]
        passed = self._passed.setdefault((function.variant, function.options), set())
        return Launch(function, check, passed)

    def _on_grid(self, launch: Any) -> KernelFunction:
        """Return the function for the brackets of a kernel with mode="simt"."""
        items = launch if isinstance(launch, tuple) else (launch,)
        if len(items) == 3 and _is_stream(items[0]):
            items = items[1:]
        if len(items) != 2 or None in items:
            forms = "[grid, block](...) or [stream, grid, block](...)"
            hint = "each is an integer, or a tuple of up to three"
            raise self._refuse("launch", f"launch {self.definition.source.name} as {forms}", hint)
        return self.function_for(_launch_options[-1], 1, grid=items[0], threads=items[1])

    def _on_cores(self, launch: Any) -> KernelFunction:
        """Return the function for the brackets of an outer kernel."""
        if not isinstance(launch, tuple) or len(launch) < 2:
            launch = (None, launch)
        stream, blocks, *choices = launch
        definition = self.definition
        definition.check_options()
        wanted = [name for name in _CHOICES if getattr(definition, name)]
        if not _is_stream(stream) or blocks is None or len(choices) != len(wanted):
            brackets = ", ".join(["stream", "block_dim", *wanted])
            message = f"launch {definition.source.name} as [{brackets}](...)"
            raise self._refuse("launch", message, "the stream may be None")
        return self.function_for(_launch_options[-1], blocks, **dict(zip(wanted, choices, strict=True)))

    def function_for(
        self,
        options: KernelOptions,
        blocks: Any,
        tiling_key: Any = None,
        datatype: Any = None,
        grid: Any = None,
        threads: Any = None,
    ) -> KernelFunction:
        """Check what a launch gives in its brackets, and return the pure function for that."""
        choices = (self._choices("tiling_key", tiling_key), self._choices("datatype", datatype))
        if not is_integer(blocks) or blocks < 1:
            raise self._refuse("launch", f"block_dim must be a positive integer, not {blocks!r}")
        if not self.definition.max_threads and grid is None and threads is None:
            return _function(self._variant(*choices), options, int(blocks))
        host_launch, count = self.definition.host_launch(blocks if grid is None else grid, threads)
        if blocks not in (1, count):
            raise self._refuse("launch", f"block_dim is {blocks}, but the grid has {count} blocks")
        return _function(self._variant(*choices, host_launch), options, count)

    def _choices(self, name: str, given: Any) -> Choices:
        """Return the items of a launch's tiling key or dtypes."""
        if given is None:
            return ()
        if not isinstance(given, Mapping) or not all(isinstance(each, Hashable) for each in given.values()):
            raise self._refuse("usage", f"{name} must be a dict of single values, not {given!r}")
        return tuple(given.items())

    def _refuse(self, code: str, message: str, hint: str | None = None) -> Error:
        return error(code, message, self.definition.at, help=hint)


def _is_stream(value: Any) -> bool:
    return value is None or hasattr(value, "synchronize")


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
    grid: int | Sequence[int] | None = None,
    threads: int | Sequence[int] | None = None,
    **options: Any,
) -> KernelFunction:
    """Make a pure function of a `pl.jit` kernel, for use under `jax.jit`, `vmap`, `grad` and `jvp`.

    It takes the kernel's arguments, changes none, and returns `{name: final value}` for each tensor that the
    kernel may write. Each argument is a memory of its own, even if one array is passed twice.

    A kernel with `mode="simt"` needs the `threads` of a block. Its `grid` is `block_dim` blocks by default.
    """
    if not isinstance(kernel, Kernel):
        message = f"expected a kernel decorated with @pl.jit, not {type(kernel).__name__}"
        raise error("usage", message, help=how_to_run(kernel))
    return kernel.function_for(
        KernelOptions().updated(**options), block_dim, tiling_key, datatype, grid, threads
    )


def check_launch(kernel: Kernel | Launch, arguments: Sequence[Any], **options: Any) -> list[Diagnostic]:
    """Return the findings of `npujax.check` for a kernel that sees memory as a launch does, by address."""
    if isinstance(kernel, Kernel):
        choices = {name: options.pop(name, None) for name in (*_CHOICES, "grid", "threads")}
        checked = _launch_options[-1].updated(**options)
        try:
            function = kernel.function_for(checked, checked.blocks, **choices)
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


def _check_options(tiling_key: Any, datatype: Any, pipeline: Any, others: dict[str, Any]) -> None:
    """Refuse an option of `pl.jit` that is unknown or of the wrong type."""
    for name in others:
        if name not in _WITHOUT_EFFECT:
            known = (*inspect.signature(jit).parameters, *_WITHOUT_EFFECT)
            raise error("usage", f"pl.jit has no option {name}", help=did_you_mean(name, known))
    if tiling_key is not None:
        check_schema(tiling_key)
    if not isinstance(datatype, Mapping | None):
        raise error("usage", f"datatype must be a dict from parameters to variable names, not {datatype!r}")
    if not isinstance(pipeline, PipelineConfig | None):
        raise error("usage", f"pipeline must be a pl.pipeline.PipelineConfig, not {pipeline!r}")


def _refuse_given(**outer_options: Any) -> None:
    """Refuse the options of an outer kernel in a kernel with mode="simt"."""
    for name, value in outer_options.items():
        if value:
            raise error("usage", f'pl.jit with mode="simt" takes no {name}')


def _most_threads(mode: str | None, max_threads: Any) -> int | None:
    """Return the limit on a block of a kernel with mode="simt", or None for an outer kernel."""
    if max_threads is None:
        return MAX_THREADS if mode == "simt" else None
    if mode != "simt":
        raise error("usage", 'pl.jit takes max_threads only with mode="simt"')
    if not is_integer(max_threads) or not 1 <= max_threads <= MAX_THREADS:
        raise error("launch", f"max_threads must be an integer in 1..{MAX_THREADS}, not {max_threads!r}")
    return int(max_threads)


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
    """Define a kernel. The names that it uses are captured now, and its body is read at first use.

    Its first launch with each set of shapes is checked. `check=True` checks every launch, and `False` none.
    With `mode="simt"`, the body is the code of one thread, and a launch gives the grid and the block.
    """
    with as_upstream_raises():
        _check_options(tiling_key, datatype, pipeline, others)
        if mode == "simt":
            sanitizer = others.get("sanitizer")
            _refuse_given(tiling_key=tiling_key, datatype=datatype, pipeline=pipeline, sanitizer=sanitizer)
        most_threads = _most_threads(mode, max_threads)
    define = functools.partial(
        Kernel,
        check=check_choice(check),
        arch=arch,
        auto_mutex=auto_mutex,
        pipeline=pipeline,
        tiling_key=tiling_key,
        datatype=datatype or {},
        mode=mode,
        max_threads=most_threads,
    )
    return define if function is None else define(function)
