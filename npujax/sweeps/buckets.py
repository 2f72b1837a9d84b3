"""A bucket is a set of sizes that one compilation serves.

For example, a graph compiled for arrays padded to 1024 elements also runs cases of 600 and 1000 elements, if
they have the same tiling key. A program that cannot be padded has a bucket for each signature, which is the
tuple of its arguments' shapes.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

_BATCH_ELEMENTS = 1 << 19
_MOST_MEMBERS = 64


@dataclass(frozen=True)
class Bucket:
    keys: tuple[int, ...]  # the tiling key of each kernel
    padded: tuple[int, ...]  # an upper bound for each extent that varies; empty if nothing is padded
    only: tuple[Any, ...] | None  # the one signature that it serves, if nothing is padded
    members: int = 1  # the number of cases in a batch
    elements: int = field(default=1, compare=False)  # the size of the largest tensor, with its padding
    example: tuple[Any, ...] = field(default=(), compare=False)  # any signature that it serves

    @staticmethod
    def for_one(signature: tuple[Any, ...], keys: tuple[int, ...] = (), elements: int = 1) -> Bucket:
        """Return a bucket that serves only this signature, and pads nothing."""
        return Bucket(keys, padded=(), only=signature, elements=elements, example=signature)

    def batched(self, cases: int) -> Bucket:
        """Return the bucket with `members` set to a power of two that suits this number of cases."""
        fitting = max(_BATCH_ELEMENTS // max(self.elements, 1), 1)
        rounded_down = 1 << (fitting.bit_length() - 1)
        return dataclasses.replace(self, members=min(next_power_of_two(cases), rounded_down, _MOST_MEMBERS))


def next_power_of_two(size: int) -> int:
    """Return the least power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()
