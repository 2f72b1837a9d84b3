"""A NumPy model of HFusion graphs, with its own reader of MLIR text.

    evaluate(text, x, gamma)                                  # a list of arrays; no reduce is split
    evaluate(text, x, splits={"%sum": Split({1: 4080})})      # by result name, or by line
    evaluate(text, x, splits=splits_of(plan.to_dict()))

Integers are held as signed NumPy types, `i1` as bool and `index` as int64.
"""

from tests.model.graph.folds import Split, splits_of
from tests.model.graph.machine import evaluate
from tests.model.graph.text import read

__all__ = ["Split", "evaluate", "read", "splits_of"]
