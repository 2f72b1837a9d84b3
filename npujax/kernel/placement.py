"""The geometry of an argument that is a view of larger storage."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    """Where an argument lies in storage that holds more than its elements. Offset and strides count bytes."""

    name: str
    offset: int  # where its first element starts
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @property
    def is_contiguous(self) -> bool:
        return self._is_dense(list(zip(self.strides, self.shape, strict=True))[::-1])

    @property
    def is_permuted(self) -> bool:
        """Whether some order of its axes is contiguous, as for a transpose."""
        return self._is_dense(sorted(zip(self.strides, self.shape, strict=True)))

    def _is_dense(self, innermost_first: list[tuple[int, int]]) -> bool:
        step = self.itemsize
        for stride, size in innermost_first:
            if size > 1 and stride != step:
                return False
            step *= size
        return True
