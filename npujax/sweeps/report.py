"""The outcome of a sweep, and its summary."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from npujax.sweeps.records import STATUSES, Record
from npujax.sweeps.tables.rows import DISABLED

_CAUSES_SHOWN = 10


@dataclass(frozen=True)
class Report:
    """What `npujax.sweep` returns. `str(report)` is the summary that the command prints."""

    results: tuple[Record, ...] = field(repr=False)  # each has the columns of results.csv as attributes
    rule: str  # how the cases were judged
    folder: Path | None = None
    missed_edges: Mapping[str, str] = field(default_factory=dict, repr=False)  # each with the reason
    notes: tuple[str, ...] = field(default=(), repr=False)
    allow_skipped: bool = field(default=False, repr=False)
    scope: tuple[str, ...] = field(default=(), repr=False)  # what was and was not checked

    @property
    def counts(self) -> dict[str, int]:
        found = Counter(record.status for record in self.results)
        return {status: found[status] for status in STATUSES}

    @property
    def passed(self) -> bool:
        """Whether no case went wrong, some passed, and any that were skipped are disabled or allowed."""
        return not self.failures and not self._failing_skips and self.counts["pass"] > 0

    @property
    def _failing_skips(self) -> int:
        """The number of skipped cases that fail the sweep."""
        if self.allow_skipped:
            return 0
        return sum(each.status == "skipped" and each.cause != DISABLED for each in self.results)

    @property
    def failures(self) -> list[Record]:
        return [record for record in self.results if record.went_wrong]

    @property
    def tiling_keys(self) -> dict[str, int]:
        """How many cases each key has. A program of several kernels joins their keys with `+`."""
        return dict(sorted(Counter(each.tiling_key for each in self.results if each.tiling_key).items()))

    @property
    def edges(self) -> dict[str, int]:
        return dict(Counter(label for each in self.results if each.edges for label in each.edges.split("; ")))

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield from (f"note: {note}" for note in self.notes)
        yield f"judged {self.rule}"
        yield from self.scope
        if self.tiling_keys:
            yield "tiling keys: " + ", ".join(f"{key} ({_cases(n)})" for key, n in self.tiling_keys.items())
        if self.edges:
            yield "edges covered:"
            yield from (f"  {label} ({_cases(count)})" for label, count in self.edges.items())
        if self.missed_edges:
            yield "edges not covered (see --cases and --max-elements):"
            yield from (f"  {label}: {why}" for label, why in self.missed_edges.items())
        warned = [each for each in self.results if each.status == "pass" and each.diagnostics]
        if warned:
            yield f"{_cases(len(warned))} passed with warnings, as {warned[0].diagnostics}"
        yield from self._causes()
        if self._failing_skips:
            skipped = _cases(self._failing_skips)
            yield (
                f"the sweep fails, since it skipped {skipped} that the table leaves enabled; "
                "--allow-skipped, or allow_skipped=True, accepts that"
            )
        totals = ", ".join(f"{count:,} {status}" for status, count in self.counts.items() if count)
        pointer = f"; see {self.folder}/results.csv" if self.folder else ""
        yield f"{_cases(len(self.results))}: {totals}{pointer}"

    def _causes(self) -> Iterator[str]:
        """Yield the commonest causes of each status other than "pass", each with an example."""
        groups: dict[tuple[str, str], list[Record]] = {}
        for record in self.results:
            if record.status != "pass":
                groups.setdefault((record.status, record.cause), []).append(record)
        ordered = sorted(groups.values(), key=lambda group: (STATUSES.index(group[0].status), -len(group)))
        for members in ordered[:_CAUSES_SHOWN]:
            first = members[0]
            yield f"{first.status}: {first.cause} ({_cases(len(members))})"
            if first.status != "skipped":
                yield from _example(next((each for each in members if each.shrunk), first))
        if len(ordered) > _CAUSES_SHOWN:
            yield f"and {len(ordered) - _CAUSES_SHOWN} more causes"


def _example(record: Record) -> Iterator[str]:
    yield f"  {record.case} {record.shapes}"
    yield f"  {record.diagnostics}"
    if record.shrunk:
        yield f"  shrunk to {record.shrunk}"
    yield f"  {record.command}"


def _cases(count: int) -> str:
    return "1 case" if count == 1 else f"{count:,} cases"
