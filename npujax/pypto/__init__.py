"""The PyPTO Pro front end: reads a kernel's Python source, and builds the kernel IR.

`definition` specialises a decorated kernel, and `kernel` reads its parameters. `inlining`, `statements` and
`expressions` walk its syntax tree. A call of a `pl` function goes to its *handler*, which `intrinsics` lists:
a function that takes the `Builder` and the call's arguments, checks them, and emits statements.
"""
