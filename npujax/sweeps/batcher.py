"""What a sweep needs of a program beyond its `Runnable`: its open sizes, and how cases share a compilation.

`kinds` has the implementations.
"""

from __future__ import annotations

import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from npujax.diagnostics import Diagnostic
from npujax.golden.bounds.bound import Bound
from npujax.golden.numbers import Array
from npujax.runtime.runnable import Parameter, Runnable
from npujax.sweeps.buckets import Bucket

if TYPE_CHECKING:
    from npujax.sweeps.batches import Batched, CaseOutcome
    from npujax.sweeps.space import Point, Space

Sizes = tuple[Any, ...]  # for each parameter a shape, a scalar's value, or None for one that is drawn
FindBounds = Callable[[], Sequence[Bound] | None]

_COMPILATIONS_KEPT = 24


@dataclass(frozen=True)
class Checked:
    """A case at its sizes, before it runs."""

    parameters: Sequence[Parameter]
    outputs: Sequence[str]
    keys: tuple[int, ...]  # of the tilings
    findings: Sequence[Diagnostic]
    prepared: Any = None  # what the batcher has worked out for these sizes, and needs again to run them


class Job(NamedTuple):
    checked: Checked
    arrays: Sequence[Array]


class Batcher(ABC):
    """A program as a sweep sees it. The defaults are for one that is compiled anew for each shape."""

    runnable: Runnable
    parameters: Sequence[Parameter]
    can_pad = False  # whether cases of different shapes can share a compilation

    checks: ClassVar[str]  # what a case that passes has been checked for
    allows_empty_tensors: ClassVar[bool] = False
    declares_sizes: ClassVar[bool] = False  # whether it says which sizes are equal, and which scalars set one
    judges_with_labels: ClassVar[bool] = True  # false if its bounds already hold all that a label would say

    # The sizes that it accepts.

    @abstractmethod
    def patterns(self) -> list[Any]:
        """Return each parameter's shape, or the size that it sets, in terms of the free sizes."""

    @abstractmethod
    def elements(self, sizes: Sizes) -> int:
        """Return the elements of the largest tensor. This raises if the sizes do not fit together."""

    @abstractmethod
    def edges(self, space: Space) -> Iterator[tuple[str, Point]]:
        """Yield the sizes at which its behaviour changes, each with a label."""

    @abstractmethod
    def check(self, sizes: Sizes) -> Checked: ...

    @abstractmethod
    def require_valid_data(self, checked: Checked, sizes: Sizes) -> None:
        """Raise if no valid arguments have these sizes, so that no case is generated for them."""

    def warnings(self) -> list[Diagnostic]:
        """Return the warnings that hold at every size."""
        return []

    # Running in batches.

    @abstractmethod
    def place(self, sizes: Sizes) -> Bucket:
        """Return the smallest bucket that serves these sizes."""

    @abstractmethod
    def merged(self, counts: Mapping[Bucket, int]) -> dict[Bucket, Bucket]:
        """Given the number of cases in each bucket, return the bucket in which those are to run."""

    def widened(self, bucket: Bucket, other: Bucket) -> Bucket:
        """Return `bucket`, padded to serve the sizes of `other` too."""
        return bucket

    def run_findings(self, job: Job) -> Sequence[Diagnostic]:
        """Return what only a run under the checker shows."""
        return [found for found in self.runnable.check(*job.arrays) if found not in job.checked.findings]

    @abstractmethod
    def run(self, bucket: Bucket, jobs: Sequence[Job]) -> list[CaseOutcome]: ...

    @abstractmethod
    def run_in_float64(self, bucket: Bucket, jobs: Sequence[Job]) -> list[CaseOutcome]: ...

    def bounds(self, bucket: Bucket, job: Job, of_golden: FindBounds) -> Sequence[Bound] | None:
        """Return the bounds that `of_golden` gives, by a cheaper way if there is one."""
        return of_golden()

    # What stored results depend on.

    def constants(self) -> Mapping[str, Any]:
        """Return the user's choices that are no options, such as a tiling key."""
        return {}

    @abstractmethod
    def code(self) -> Sequence[Any]:
        """Return the objects whose fingerprint changes when the user edits the program."""

    def code_digest_at(self, sizes: Sizes) -> str | None:
        """Return a digest of the program at these sizes, if it is read anew for each."""
        return None


def kept_compilations(compile_: Callable[..., Batched]) -> Callable[[Hashable, Bucket], Batched]:
    """Cache a function of a kind of run and a bucket. Threads that ask together get one compilation."""
    lock = threading.Lock()
    cached = functools.lru_cache(_COMPILATIONS_KEPT)(compile_)

    def get(kind: Hashable, bucket: Bucket) -> Batched:
        with lock:
            return cached(kind, bucket)

    return get
