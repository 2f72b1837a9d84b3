"""Lowers a scheduled graph to JAX.

`program` runs the graph's kernels and other nodes in order. A fused kernel is a loop nest (see
`autoschedule.nest`), which `loops` runs; any other node has a rule in `whole`. Values pass between nodes as
`Encoded`, and the evaluator in the `Frame` hands each rule plain arrays that are safe to compute with.

One tile at a time would be slow, so one *step* of a JAX loop covers many tiles (see `steps`). A *lane* is one
position within a tile or a step.
"""
