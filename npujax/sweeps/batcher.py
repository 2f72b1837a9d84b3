"""What a sweep needs of a program beyond its `Runnable`: its free sizes, and how cases share a compilation.

Compiling usually takes far longer than running a case. So cases are sorted into buckets (see `buckets`), and
the cases of a bucket run in batches under one compilation. `kinds` implements this for graphs and for
kernels.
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

Sizes = tuple[Any, ...]  # for each parameter a shape, a scalar's value, or None for a random scalar
FindBounds = Callable[[], Sequence[Bound] | None]  # computes each output's rounding bound, on demand

_COMPILATIONS_KEPT = 24


@dataclass(frozen=True)
class Checked:
    """The result of checking a program at one case's sizes, before any data is made."""

    parameters: Sequence[Parameter]
    outputs: Sequence[str]  # the names of the outputs
    keys: tuple[int, ...]  # the tiling key of each kernel of a graph
    findings: Sequence[Diagnostic]
    prepared: Any = None  # what the batcher has worked out for these sizes, and needs again to run them


class Job(NamedTuple):
    """A case that is ready to run. `arrays` has the argument for each parameter."""

    checked: Checked
    arrays: Sequence[Array]


class Batcher(ABC):
    """A program as a sweep sees it. The defaults suit a program that is compiled anew for each shape."""

    runnable: Runnable
    parameters: Sequence[Parameter]
    can_pad = False  # whether cases of different shapes are sure to share a compilation
    uses_cube = False  # if so, a scalar may be a scale, and need a range of its own

    checks: ClassVar[str]  # the summary's list of what a passing case was checked for
    allows_empty_tensors: ClassVar[bool] = False
    # Whether the program itself says which sizes are equal, and which scalars are sizes.
    declares_sizes: ClassVar[bool] = False
    judges_with_labels: ClassVar[bool] = True  # false if its bounds already hold all that a label would say

    # The sizes that it accepts.

    @abstractmethod
    def patterns(self) -> list[Any]:
        """Return each parameter's pattern: its shape in terms of the free sizes, such as (N, 4096).

        For a scalar, the pattern is the size that the scalar sets, or None if it sets none.
        """

    @abstractmethod
    def elements(self, sizes: Sizes) -> int:
        """Return the number of elements of the largest tensor. Raise if the sizes do not fit together."""

    @abstractmethod
    def edges(self, space: Space) -> Iterator[tuple[str, Point]]:
        """Yield sizes at which the program's behaviour changes, each with a label. Some may be missed."""

    @abstractmethod
    def check(self, sizes: Sizes) -> Checked:
        """Run the checks that need only the sizes, and no data."""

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
        """Map each bucket to the bucket in which its cases run, given the number of cases in each.

        Several buckets may map to one larger bucket, to save compilations. The new buckets have their batch
        size set.
        """

    def widened(self, bucket: Bucket, other: Bucket) -> Bucket:
        """Return `bucket`, padded to serve the sizes of `other` too."""
        return bucket

    def runnable_for(self, bucket: Bucket) -> Runnable:
        """Return the program that checks and inspects the cases of a bucket, one at a time."""
        return self.runnable

    def run_findings(self, bucket: Bucket, job: Job) -> Sequence[Diagnostic]:
        """Run the job under the checker, and return the findings that its sizes alone did not give."""
        found = self.runnable_for(bucket).check(*job.arrays)
        return [finding for finding in found if finding not in job.checked.findings]

    @abstractmethod
    def run(self, bucket: Bucket, jobs: Sequence[Job]) -> list[CaseOutcome]: ...

    @abstractmethod
    def run_in_float64(self, bucket: Bucket, jobs: Sequence[Job]) -> list[CaseOutcome]: ...

    def bounds(self, bucket: Bucket, job: Job, of_golden: FindBounds) -> Sequence[Bound] | None:
        """Return each output's rounding bound. `of_golden` computes them; a subclass may be faster."""
        return of_golden()

    # What stored results depend on.

    def constants(self) -> Mapping[str, Any]:
        """Return the user's choices other than options, such as a kernel's tiling key."""
        return {}

    @abstractmethod
    def code(self) -> Sequence[Any]:
        """Return the objects whose fingerprint changes when the user edits the program."""

    def code_digest_at(self, sizes: Sizes) -> str | None:
        """Return a digest of the program's IR at these sizes, or None if the IR is the same for all."""
        return None


def kept_compilations(compile_: Callable[..., Batched]) -> Callable[[Hashable, Bucket], Batched]:
    """Cache a function of a kind of run and a bucket. Threads that ask together get one compilation."""
    lock = threading.Lock()
    cached = functools.lru_cache(_COMPILATIONS_KEPT)(compile_)

    def get(kind: Hashable, bucket: Bucket) -> Batched:
        with lock:
            return cached(kind, bucket)

    return get
