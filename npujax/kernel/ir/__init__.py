"""The typed IR of one specialised kernel: structured statements over scalar and array variables.

A *lane* runs the statements: a block outside a `Launch`, and a thread inside it. Callees are inlined, every
conversion is explicit, and so is every check on a value: an access trusts the `Require` before it.
Variables, labels, allocations and statements compare by identity, so they can be the keys of an analysis.
"""

from npujax.kernel.ir.access import Atomic, Direction, Dump, Fill, Load, Store, Transfer
from npujax.kernel.ir.arrays import Convert, Formula, Step, TileApply
from npujax.kernel.ir.compute import (
    WARP_SIZE,
    Apply,
    Assign,
    Bitcast,
    Cast,
    Coordinate,
    Let,
    Position,
    Shuffle,
    Vote,
    WarpFunction,
    WarpReduce,
)
from npujax.kernel.ir.control import Exit, For, If, Label, Launch, Scope, While, escapes
from npujax.kernel.ir.module import Module, Parameter
from npujax.kernel.ir.signals import MUTEX_IDS, Barrier, Print, Probe, Require, Sync
from npujax.kernel.ir.statement import Body, Effect, EffectKind, Leaf, Pure, Statement, rewritten, walk
from npujax.kernel.ir.values import Allocation, Const, Region, Shape, Value, Var, View, row_major

__all__ = [
    "MUTEX_IDS",
    "WARP_SIZE",
    "Allocation",
    "Apply",
    "Assign",
    "Atomic",
    "Barrier",
    "Bitcast",
    "Body",
    "Cast",
    "Const",
    "Convert",
    "Coordinate",
    "Direction",
    "Dump",
    "Effect",
    "EffectKind",
    "Exit",
    "Fill",
    "For",
    "Formula",
    "If",
    "Label",
    "Launch",
    "Leaf",
    "Let",
    "Load",
    "Module",
    "Parameter",
    "Position",
    "Print",
    "Probe",
    "Pure",
    "Region",
    "Require",
    "Scope",
    "Shape",
    "Shuffle",
    "Statement",
    "Step",
    "Store",
    "Sync",
    "TileApply",
    "Transfer",
    "Value",
    "Var",
    "View",
    "Vote",
    "WarpFunction",
    "WarpReduce",
    "While",
    "escapes",
    "rewritten",
    "row_major",
    "walk",
]
