"""Decides whether some legal order of a kernel's atomics gives a device's outputs.

Take a kernel in which threads 0, 1 and 2 have the values 5, 7 and 5, and each appends its value to a list:

    old = atomic_add(n[0], 1)  # n[0] starts at 0
    out[old] = v

The emulator gives out = [5, 7, 5]. A device that gives [7, 5, 5] is right too, since thread 1 may come first.
A device that gives [7, 7, 5] is wrong in every order. These terms are used throughout the package:

- A *counter* is a buffer on which the order of atomics matters, here `n`. A *cell* is one element of it.
- A *lane* is a thread, or the scalar code of a block.
- An *event* is one execution of an atomic by one lane. Here there are three. Its *old value* is what the
  atomic returns.
- A *chain* is the events on one cell with no plain access between them. Here all three form one chain.
- Where a chain only counts up or only down, an event's *ticket* is how far the chain had counted before it.
  Here that is the old value. If `n[0]` started at 10, the old value 12 would be ticket 2.
- A *record* is all that is written under one ticket, here one `v`. Each write is a *field* of the record.
- Records that would write the same values to the same places for a ticket are of one *kind*. Here the two
  5s are one kind, and the 7 another. (`logged.Kind` is unrelated: it tells reads from writes in the log.)
- A *slot* is where the record of one ticket goes, here `out[ticket]`.
- A *candidate* is a kind and a ticket whose slot holds such a record on the device. [7, 5, 5] has three:
  the 7 at ticket 0, and the 5 at tickets 1 and 2.
- A *probe* is a run in which the atomics return made-up old values, to see how the writes depend on them.

A guess at the order may be wrong at no risk, since an order counts only when the log of its own run shows it
to be legal. But `NoOrder` fails the device, so it needs a proof. Every test that leads to it must err towards
"not proved", which at worst gives `Undecided`.

Start with `results` and `search`, which drives these steps. Then read the modules in this order:

1. `dependence` finds, without a run, the counters and all that depends on their order.
2. `guided` rewrites the kernel to take old values from tables, and `logged` to log its accesses.
   `trace` runs it. `chains` groups the logged events.
3. `observations` sets the logged writes beside the device's outputs. From those, `guesses` is filled with
   old values: by `values` where they are stored, by `claims` for a compare-and-swap table, and by `slots`
   where they are addresses. `slots` builds on `records`, `matching` and `holders`.
4. `precedence` sorts the events into an order that fits the guesses. `runs` reruns the kernel in that
   order, and checks that it is legal.
5. `contradictions`, `symmetry` and parts of step 3 prove that no order exists. The static analyses in
   `uniformity` and `formulas` say when such a proof applies.

`groups` and `tables` are helpers for NumPy and for building IR.
"""

from npujax.golden.atomics.dependence import order_dependent
from npujax.golden.atomics.results import NoOrder, Replay, Undecided
from npujax.golden.atomics.search import find_order

__all__ = ["NoOrder", "Replay", "Undecided", "find_order", "order_dependent"]
