"""Interval arithmetic: every value that a faultless device may compute. docs/verdicts.md states the rules.

On the INTERVAL path a float is encoded as one complex number, whose real part is the low end and whose
imaginary part is the high end. So every move, loop and memory access carries intervals unchanged.
"""
