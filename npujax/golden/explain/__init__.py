"""Explains a mismatch: where the wrong elements lie, and which cause reproduces their values.

Nothing here changes a verdict. Start with `search`, which drives the rest:

- `explanation` and `places` say which elements are wrong, and what they share, such as one tile.
- A *pattern* is a possible cause that needs only the arrays, such as "the last two axes are swapped".
  `patterns` and `uncleared` make them.
- A *hypothesis* is a possible cause that needs a changed run of the program, such as "this cast rounds
  down". The `graph_*` and `kernel_*` modules make them.
- A *magnifier* is a hypothesis that one op turns a legal last-bit difference into a large one.
- `causes` keeps the patterns and hypotheses that reproduce the device's values.

Throughout, `actual` is the device's output, and `base` is the program's output with no cause applied.
"""
