"""A bucket is a set of sizes that one compilation serves."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

_BATCH_ELEMENTS = 1 << 19
_MOST_MEMBERS = 64


@dataclass(frozen=True)
class Bucket:
    keys: tuple[int, ...]  # the tiling key of each kernel
    padded: tuple[int, ...]  # an upper bound for each extent that varies; none if nothing is padded
    only: tuple[Any, ...] | None  # the one signature that it serves, if nothing is padded
    members: int = 1  # of a batch
    elements: int = field(default=1, compare=False)  # of its largest tensor
    example: tuple[Any, ...] = field(default=(), compare=False)  # any signature that it serves

    @staticmethod
    def for_one(signature: tuple[Any, ...], keys: tuple[int, ...] = (), elements: int = 1) -> Bucket:
        return Bucket(keys, padded=(), only=signature, elements=elements, example=signature)

    def batched(self, cases: int) -> Bucket:
        """Return the bucket with a size of batch, a power of two, that suits so many cases."""
        fitting = max(_BATCH_ELEMENTS // max(self.elements, 1), 1)
        rounded_down = 1 << (fitting.bit_length() - 1)
        return dataclasses.replace(self, members=min(next_power_of_two(cases), rounded_down, _MOST_MEMBERS))


def next_power_of_two(size: int) -> int:
    """Return the least power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()
