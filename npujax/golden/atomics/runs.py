"""Holds a run in some order of atomics, checks that it is legal, and moves on to another order."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np

from npujax.golden.atomics.chains import Chains
from npujax.golden.atomics.guesses import Guess, all_stages, known_stages, placing
from npujax.golden.atomics.guided import Guide
from npujax.golden.atomics.precedence import Precedence, Stages
from npujax.golden.atomics.tables import to_bits
from npujax.golden.atomics.trace import Trace, Tracer
from npujax.golden.numbers import Array
from npujax.kernel.analysis.buffers import Buffer

Guesses = Mapping[Buffer, Guess]

_LENIENT = {"lenient": np.ones(1, np.int64)}
_EXTRA_EVENTS = 15  # `Run.prolonged` guides about this many extra events for each event of the run
_ATTEMPTS = 4  # new old values can change which atomics there are, and then the order is made again


def _joined_bits(values: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Return the bits of the old values of all counters, and of their final values."""
    olds = np.concatenate([to_bits(old) for old, _ in values])
    finals = np.concatenate([to_bits(final) for _, final in values])
    return olds, finals


class Run:
    """A trace, and a rank for each of its rows that says in which order the atomics land."""

    def __init__(self, tracer: Tracer, trace: Trace, ranks: Array) -> None:
        self.tracer = tracer
        self.trace = trace
        self.ranks = ranks
        self.chains = {counter: Chains(trace, counter) for counter in trace.dependence.counters}
        # The rows of all events, in the order of any guide that is made from this run.
        self._rows = np.concatenate([chains.rows for chains in self.chains.values()])

    @classmethod
    def unguided(cls, tracer: Tracer, settings: dict[str, Array] | None = None) -> Run:
        """Return the run in the emulator's own order."""
        trace = tracer.run(Guide.empty(), settings)
        return cls(tracer, trace, np.arange(len(trace)))

    @functools.cached_property
    def precedence(self) -> Precedence:
        return Precedence(self.trace)

    @functools.cached_property
    def _played(self) -> dict[Buffer, tuple[Array, Array]]:
        return {counter: chains.played(self.ranks[chains.rows]) for counter, chains in self.chains.items()}

    @property
    def finals(self) -> dict[Buffer, Array]:
        """For each counter, the value that each event's chain ends with."""
        return {counter: final for counter, (_, final) in self._played.items()}

    def guided_rows(self, positions: Array) -> Array:
        """Return the row of this run for each position in a guide that was made from it; -1 for -1."""
        return np.append(self._rows, -1)[positions]

    def probed(self, counter: Buffer, old: Array) -> Trace:
        """Run with these old values on one counter, whether or not any order gives them.

        `old` is indexed by event. The other counters keep the old values of this run.
        """
        olds = {each: chains.old for each, chains in self.chains.items()} | {counter: old}
        guide = self._guide([(olds[each], final) for each, final in self.finals.items()])
        return self.tracer.run(guide, _LENIENT)

    def prolonged(self, counter: Buffer, is_stop: Array) -> Run:
        """Return a run, not a legal one, in which lanes go on where a high ticket made them leave a loop.

        In a work queue, a lane stops at a ticket past the last item. On the device it may have drawn lower
        tickets, and so made more atomics than here. The events in the mask `is_stop` get ticket 0 instead, as
        do a bounded number of further events of their lanes, so that the log has those atomics too.
        """
        own = self.chains[counter]
        start = own.start[own.chain]
        olds = {each: chains.old for each, chains in self.chains.items()}
        olds[counter] = np.where(is_stop, start, own.old)
        guide = self._guide([(olds[each], final) for each, final in self.finals.items()])
        stops = np.flatnonzero(is_stop)
        extra = np.repeat(stops, _EXTRA_EVENTS * len(own) // stops.size)
        more = self.trace.guide_for(
            own.rows[extra], to_bits(start[extra]), to_bits(self.finals[counter][extra])
        )
        trace = self.tracer.run(guide.followed_by(more), _LENIENT)
        return Run(self.tracer, trace, np.arange(len(trace)))

    def _guide(self, values: list[tuple[Array, Array]]) -> Guide:
        return self.trace.guide_for(self._rows, *_joined_bits(values))

    def reordered(self, guesses: Guesses) -> tuple[Run, Guesses] | None:
        """Return a legal run that follows the guesses as far as they fit, and the guesses for its events.

        Return None if no such run was found, which does not prove that there is none.
        """
        run = self
        for _ in range(_ATTEMPTS):
            ranks = run._arranged(guesses)
            if ranks is None:
                return None
            guide = run._guide([chains.played(ranks[chains.rows]) for chains in run.chains.values()])
            trace = self.tracer.run(guide)
            earlier = run.guided_rows(trace.guided_by)
            after = Run(self.tracer, trace, ranks[earlier])
            guesses = {
                counter: guess.carried(run.chains[counter].events_of(earlier[after.chains[counter].rows]))
                for counter, guess in guesses.items()
            }
            if after.is_legal(ranks):
                return after, guesses
            run = after
        return None

    def _arranged(self, guesses: Guesses) -> Array | None:
        """Return ranks that follow the guesses, program order and barriers, or None if those conflict."""
        parts = [(self.chains[c], guess, placing(self.chains[c], guess)) for c, guess in guesses.items()]
        as_emulated = np.arange(len(self.trace))
        ranks = self.precedence.proposed_ranks([all_stages(*part, as_emulated) for part in parts])
        if (ranks < 0).any():
            # The events that fill gaps may have to follow known ones elsewhere.
            known = [known_stages(chains, placed, placed.is_known) for chains, _, placed in parts]
            ranks = self.precedence.proposed_ranks(known)
            if (ranks >= 0).all():
                ranks = self.precedence.proposed_ranks([all_stages(*part, ranks) for part in parts])
        return None if (ranks < 0).any() else ranks

    def is_legal(self, proposed: Array) -> bool:
        """Whether some interleaving of the threads would do all that this guided run did.

        This check is what makes wrong guesses harmless. `proposed` has the ranks from which the run's guide
        was made. They are tried first, since checking an order is quicker than finding one.
        """
        trace = self.trace
        entries = trace.guided_by[self._rows]
        if trace.has_fault or (entries < 0).any():
            return False
        olds, finals = _joined_bits(list(self._played.values()))
        if (olds != trace.columns["old"][self._rows]).any() or (finals != trace.guide.final[entries]).any():
            return False
        stages = [
            Stages(chains.rows, chains.chain, self.ranks[chains.rows]) for chains in self.chains.values()
        ]
        if proposed.size == len(trace) and self.precedence.allows(proposed, stages):
            return True
        return bool((self.precedence.ranks(stages) >= 0).all())
