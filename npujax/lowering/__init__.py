"""Lowers a scheduled graph to JAX.

`program` runs its steps in order. A fused kernel is a loop nest, which `loops` runs; any other node has a
rule in `whole`. Values pass between nodes as `Encoded`, and the evaluator in the `Frame` hands each rule
plain arrays that are safe to compute with.
"""
