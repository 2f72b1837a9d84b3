"""Decides whether some legal order of a kernel's atomics gives a device's outputs.

The kernel runs with a log of its atomics, and of the accesses that depend on them (`logged`, `trace`). The
device's outputs suggest which old value each atomic got (`values`, `slots`, `claims`). Those guesses become
an order (`chains`, `precedence`), and the kernel runs again with the old values of that order.

A *counter* is a buffer on which the order of atomics matters. An *event* is one atomic of one thread. Where a
counter only counts up or down, an event's *ticket* is how far it had counted before.

A guess may be wrong at no risk: an order counts only when the log of its own run shows it to be legal.
`NoOrder` needs a proof instead, so it comes only from guesses that are certain, and from `symmetry`.
"""

from npujax.golden.atomics.dependence import order_dependent
from npujax.golden.atomics.results import NoOrder, Replay, Undecided
from npujax.golden.atomics.search import find_order

__all__ = ["NoOrder", "Replay", "Undecided", "find_order", "order_dependent"]
