"""Proves that no order exists, from old values that are certain and yet contradict each other.

Two threads may both have stored ticket 3, say, or one thread ticket 5 and then ticket 2. A `NoOrder` fails
the device, so only guesses with `Trust.CERTAIN` are used. None means that nothing was proved.
"""

from __future__ import annotations

import numpy as np

from npujax.golden.atomics.groups import greatest, sorted_by, starts_run
from npujax.golden.atomics.guesses import Guess, Trust, known_stages, placing
from npujax.golden.atomics.observations import Observations
from npujax.golden.atomics.precedence import Stages
from npujax.golden.atomics.results import NoOrder
from npujax.golden.atomics.runs import Guesses
from npujax.golden.numbers import Array


def broken_chain(observed: Observations, guess: Guess) -> NoOrder | None:
    """Return a `NoOrder` if two events share a ticket, or one finds a value that no event left for it."""
    chains = observed.chains
    guess = guess.certain()
    is_certain = guess.trust == Trust.CERTAIN
    counts = chains.direction[chains.chain] != 0
    events = np.flatnonzero(is_certain & counts)
    if events.size:
        ticket = chains.ticket(guess.old)
        events = events[sorted_by(chains.chain[events], ticket[events], chains.size[events])]
        ends = ticket[events] + chains.size[events]
        overlaps = ~starts_run(chains.chain[events])[1:] & (ticket[events[1:]] < ends[:-1])
        if overlaps.any():
            sharing = np.union1d(events[:-1][overlaps], events[1:][overlaps])
            return _refusal(observed, guess, "they need a ticket to be given out twice", sharing)
    is_complete = chains.all_in_chain(is_certain)[chains.chain] & ~counts
    if is_complete.any():
        placed = placing(chains, guess)
        ranks = placed.stage
        differs = is_complete & (chains.played(ranks)[0] != guess.old)
        if differs.any():
            # One break shifts all that follows it, so show only the first in each chain.
            is_first = -ranks == greatest(chains.chain[differs], -ranks[differs], chains.count)[chains.chain]
            why = "they need an atomic to find a value that the one before it did not leave"
            return _refusal(observed, guess, why, np.flatnonzero(differs & is_first))
    return None


def broken_order(observed: Observations, guesses: Guesses) -> NoOrder | None:
    """Return a `NoOrder` if the certain old values go against program order or a barrier."""
    run = observed.run
    stages: list[Stages] = []
    for counter, guess in guesses.items():
        placed = placing(run.chains[counter], guess.certain())
        stages.append(known_stages(run.chains[counter], placed, placed.is_forced))
    chains = observed.chains
    guess = guesses[observed.counter]
    is_stuck = (run.precedence.promised_ranks(stages)[chains.rows] < 0) & (guess.trust == Trust.CERTAIN)
    if not is_stuck.any():
        return None
    # An event is stuck if it lies on a cycle of the precedence graph, or after one. To point at the cause,
    # show a lane whose tickets go backwards, or else the first stuck event of each chain.
    own = stages[list(guesses).index(observed.counter)]
    events = chains.events_of(own.rows)
    order = sorted_by(own.group, chains.lane[events])
    falls = ~starts_run(own.group[order], chains.lane[events[order]])[1:] & (np.diff(own.stage[order]) < 0)
    if falls.any():
        why = "they need a thread's later atomic to land before its earlier one"
        return _refusal(observed, guess, why, events[np.union1d(order[:-1][falls], order[1:][falls])])
    order = sorted_by(own.group, own.stage)
    stuck = events[order][is_stuck[events[order]]]
    why = "they need an atomic to land before one that a barrier, or its thread's own order, puts first"
    shown = stuck[starts_run(chains.chain[stuck])] if stuck.size else np.flatnonzero(is_stuck)
    return _refusal(observed, guess, why, shown)


def _refusal(observed: Observations, guess: Guess, why: str, events: Array) -> NoOrder:
    """Return a `NoOrder` that blames the elements in which the device shows these events' old values."""
    output = guess.output[events[0]]
    return observed.no_order(why, output, guess.element[events[guess.output[events] == output]])
