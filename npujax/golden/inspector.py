"""What goldens need to know of a program's inside, beyond its `Runnable`. `kinds` has the implementations."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from npujax.diagnostics import Diagnostic, error
from npujax.golden.bounds.bound import Bound
from npujax.golden.case import Label, TileMap
from npujax.golden.explain.hypotheses import Hypothesis, Outputs
from npujax.golden.inputs import Recipe
from npujax.golden.numbers import Array
from npujax.runtime.runnable import Runnable, results_of

if TYPE_CHECKING:
    from npujax.golden.atomics import NoOrder, Replay, Undecided
    from npujax.golden.explain.causes import Inquiry

NO_KERNEL = "it depends on the order of atomics, and only the kernel can tell which are legal: give --kernel"


@dataclass(frozen=True, eq=False)
class Inspector(ABC):
    """A program and its arguments. A method with a default is for what only some kinds of program have."""

    runnable: Runnable
    arguments: Sequence[Any]  # arrays; `special_recipes` also takes shapes

    # A tensor of more bytes can be checked, but not computed with.
    max_tensor_bytes: ClassVar[float] = float("inf")

    def run(self, **options: Any) -> list[Array]:
        """Return the outputs, with these options changed."""
        return results_of(self.runnable.with_options(**options), self.arguments)

    # For making a golden.

    @abstractmethod
    def special_recipes(self) -> dict[int, Recipe]:
        """Return, by argument, the data for those that need their own, as an index needs a range."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """Return what a manifest records of the program."""

    def findings(self) -> list[Diagnostic]:
        """Return the diagnostics of `npujax.check`. A fault that a run raises anyway may be left out."""
        return self.runnable.check(*self.arguments)

    def float64_results(self) -> list[Array]:
        return self.run(mode="float64")

    def tiles(self) -> Sequence[TileMap | None] | None:
        """Return how each output is cut into tiles."""
        return None

    def writers(self) -> Sequence[Array] | None:
        """Return `Output.writers` for each output, or None if that is not known."""
        return None

    def values(self, names: Sequence[str], results: Outputs) -> dict[str, Array]:
        """Return these intermediate values of the run that gave `results`."""
        raise error("unsupported", "only a graph has named values", help="store it to a tensor in the kernel")

    # For the verdict.

    @abstractmethod
    def labels(self) -> list[Label]:
        """Return for each output how closely a device must reproduce it."""

    @abstractmethod
    def bounds(self) -> list[Bound] | None:
        """Return what rounding can explain of each output, or None if nothing rounds or no bound is found."""

    def value_bounds(self, names: Sequence[str]) -> dict[str, Bound]:
        return {}

    def find_order(self, actuals: Sequence[Array | None]) -> Replay | NoOrder | Undecided:
        """Search for a legal order of the atomics that gives these outputs."""
        raise error("unsupported", NO_KERNEL)

    def bounds_in(self, order: Replay) -> list[Bound] | None:
        """Return the bounds under an order that `find_order` has found."""
        return None

    # For explaining a mismatch.

    @abstractmethod
    def trace_nonfinite(self, outputs: Mapping[int, Array]) -> list[str]:
        """Return a sentence for each of these outputs, on where its first NaN or infinity comes from."""

    @abstractmethod
    def summed_outputs(self) -> set[int]:
        """Return the numbers of the outputs that a device builds up by adding into them."""

    @abstractmethod
    def hypotheses(
        self, base: Outputs, actuals: Outputs
    ) -> tuple[Iterator[Hypothesis], Iterator[Hypothesis]]:
        """Return the causes to try, and the ops that may magnify a difference.

        `base` has the emulator's outputs, and `actuals` the device's.
        """

    def shortlist(self, base: Outputs, actuals: Outputs) -> Iterator[Hypothesis] | None:
        """Return the likely causes of values that are far off, or None if it is quick to try all causes."""
        return None

    def search_excerpt(self, base: Outputs, inquiries: dict[int, Inquiry]) -> bool:
        """Try the hypotheses on a part of a large case, if one stands for it all. Return whether it did."""
        return False


def source_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
