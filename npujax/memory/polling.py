"""The order that a flag in a tensor gives: one core writes it, and another polls it until it changes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from npujax.memory.cells import Pieces
from npujax.memory.events import PIPES, Access, Array, S, Site, block_of, thread_of
from npujax.memory.order import Order
from npujax.memory.tickets import Heard, Tickets, both, pipe_key


class Polling:
    """Of one tensor. Its flags are the elements that scalar code polls."""

    def __init__(self, pieces: Pieces, accesses: Sequence[Access], order: Order, tickets: Tickets) -> None:
        self._order, self._tickets = order, tickets
        self._flags = np.unique(np.concatenate([pieces.touched(x)[0] for x in accesses if x.site.polls]))
        self._published: dict[int, Heard | None] = {}

    def access(self, site: Site, pieces: Array, who: Array) -> Array:
        """Pass order on through the flags. Return which places read a flag, and so are in no race."""
        is_flag = np.isin(pieces, self._flags) & (thread_of(who) < 0)
        pairs = zip(pieces[is_flag].tolist(), who[is_flag].tolist(), strict=True)
        if site.kind in ("write", "atomic"):
            for flag, lane in pairs:
                self._published[flag] = both(self._published.get(flag), self._done(lane, site.pipe))
        elif site.pipe == S:
            for flag, lane in pairs:
                for pipe in range(len(PIPES)):  # nothing is issued until the loop ends
                    self._tickets.tell(block_of(lane), pipe, self._published.get(flag))
            return is_flag
        return np.zeros_like(is_flag)

    def _done(self, who: int, pipe: int) -> Heard:
        """What is over before this write."""
        block = block_of(who)
        ticks = enumerate(self._order.known[block, pipe].tolist())
        sources = filter(None, [self._tickets.of(who, pipe)])
        return Heard(tuple(sources), tuple((pipe_key(block, other), tick) for other, tick in ticks))
