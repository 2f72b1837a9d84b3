"""`torch.npu.NPUGraph`, which captures launches and torch calls, and makes them again at each replay.

As on a card, capturing leaves every existing tensor as it was. A torch call is still made, for the sake of
the tensors that it returns, and its writes are undone when the capture ends.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from npujax.compat.torch_device import is_on_device
from npujax.diagnostics import Error, error
from npujax.runtime.kernels.launch import DEFER_LAUNCH, Launch

Step = Callable[[], None]

# These hand a tensor's contents to Python, or do their work out of sight.
_NOT_CAPTURED = frozenset(
    """
    item tolist numpy equal allclose is_nonzero backward grad
    __array__ __bool__ __complex__ __contains__ __float__ __format__ __index__ __int__ __repr__
    """.split()  # noqa: SIM905
)
_ALLOCATIONS = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})


def _tensors(values: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _aliases(values: Any) -> Any:
    """Return the values with a new tensor on the memory of each, so that reshaping one spares the other."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, values)


def _cannot_capture(name: str, why: str) -> Error:
    hint = "move it out of the capture; a card cannot capture it either"
    return error("unsupported", f"an NPUGraph cannot replay torch's {name}, {why}", help=hint)


def _call_again(function: Any, inputs: Any, outputs: list[Any]) -> None:
    """Call a torch function, and put its results where those of the captured call are."""
    arguments, keywords = _aliases(inputs)
    results = _tensors(function(*arguments, **keywords))
    if [result.shape for result in results] != [output.shape for output in outputs]:
        raise _cannot_capture(function.__name__, "whose shape depends on a tensor's contents")
    for output, result in zip(outputs, results, strict=True):
        if output.data_ptr() != result.data_ptr():
            output.copy_(result)


class _Capture(TorchFunctionMode):
    """Lists a step for each launch, and for each torch call that may change a tensor on the device."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self._contents: dict[Any, Any] = {}  # of each storage, before the first call that was given it

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function.__name__
        if name == "__get__" or name in _ALLOCATIONS:  # an attribute of a tensor is at most a view
            return function(*args, **kwargs)
        on_device = list(filter(is_on_device, _tensors((args, kwargs))))
        if on_device and name in _NOT_CAPTURED:
            raise _cannot_capture(name, "which needs a tensor's contents on the host")
        for storage in (tensor.untyped_storage() for tensor in on_device):
            if storage not in self._contents:
                self._contents[storage] = storage.clone()
        inputs = _aliases((args, kwargs))
        result = function(*args, **kwargs)
        outputs = _aliases(_tensors(result))
        if on_device and not all(map(is_on_device, outputs)):
            raise _cannot_capture(name, "which moves a tensor to the host")
        if on_device or any(map(is_on_device, outputs)):
            self.steps.append(functools.partial(_call_again, function, inputs, outputs))
        return result

    def add_launch(self, launch: Launch, arguments: Sequence[Any], named: dict[str, Any]) -> None:
        """Keep a launch, with its tensors by address, and its scalars and tiling struct by value."""

        def kept(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return value.detach()
            return value if hasattr(value, "shape") else copy.deepcopy(value)

        keywords = {name: kept(value) for name, value in named.items()}
        self.steps.append(functools.partial(launch, *map(kept, arguments), **keywords))

    def undo_writes(self) -> None:
        for storage, contents in self._contents.items():
            storage.copy_(contents)


class NPUGraph:
    """The work between `capture_begin` and `capture_end`."""

    def __init__(self) -> None:
        self._steps: list[Step] | None = None
        self._open = contextlib.ExitStack()

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Capture the work of the block. If the block raises, the graph holds nothing."""
        self.reset()
        capture = _Capture()
        token = DEFER_LAUNCH.set(capture.add_launch)
        try:
            with capture:
                yield
        finally:
            DEFER_LAUNCH.reset(token)
            capture.undo_writes()
        self._steps = capture.steps

    def capture_begin(self, *arguments: Any, **keywords: Any) -> None:
        self._open.enter_context(self.capturing())

    def capture_end(self) -> None:
        self._open.close()

    def replay(self) -> None:
        if self._steps is None:
            raise error("usage", "this NPUGraph has no finished capture to replay")
        for step in self._steps:
            step()

    def reset(self) -> None:
        self._steps = None

    def pool(self) -> None:
        """Return the handle of a memory pool, of which npujax needs none."""


def _graph(npu_graph: NPUGraph, *arguments: Any, **keywords: Any) -> contextlib.AbstractContextManager[None]:
    return npu_graph.capturing()


MEMBERS = {
    "NPUGraph": NPUGraph,
    "graph": _graph,
    "graph_pool_handle": lambda: None,
    "is_current_stream_capturing": lambda: DEFER_LAUNCH.get() is not None,
}
