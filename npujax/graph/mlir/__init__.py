"""Reads and prints graphs as MLIR text, without MLIR itself.

`syntax` parses the text into a tree, `forms` and `templates` read each op's own syntax, and `reader` builds
the graph. `printer` and `op_printer` go the other way.
"""
