"""A store of arrays that keeps the large ones in a temporary file, so that they take no memory."""

import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import IO, Any, TypeVar

import numpy as np

from npujax.diagnostics import error

Array = np.ndarray[Any, Any]
Key = TypeVar("Key")

_LARGE = 1 << 24  # bytes


class Spill(Mapping[Key, Array]):
    """A large array is mapped anew, and read-only, each time that it is looked up."""

    def __init__(self, in_memory: Mapping[Key, Array]) -> None:
        self._in_memory = dict(in_memory)
        self._mappers: dict[Key, Callable[[], Array]] = {}

    def add(self, key: Key, array: Array, *, is_blank: bool = False) -> None:
        """Store an array. A blank one has never been touched, so it takes no memory and needs no file."""
        if is_blank or array.nbytes < _LARGE:
            self._in_memory[key] = array
            return
        try:
            offset = self._file.seek(0, 2)
            self._file.write(np.ascontiguousarray(array).view(np.uint8).data)
            self._file.flush()
        except OSError as problem:
            message = f"cannot keep the graph's values in a temporary file: {problem.strerror}"
            raise error("file", message, help="set TMPDIR to a folder with more room") from None
        self._mappers[key] = partial(np.memmap, self._file, array.dtype, "r", offset, array.shape)

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the store)
        weakref.finalize(self, file.close)
        return file

    def __getitem__(self, key: Key) -> Array:
        if key in self._in_memory:
            return self._in_memory[key]
        return np.asarray(self._mappers[key]())

    def __iter__(self) -> Iterator[Key]:
        return iter((*self._in_memory, *self._mappers))

    def __len__(self) -> int:
        return len(self._in_memory) + len(self._mappers)
