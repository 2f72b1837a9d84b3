"""Runs the calls of register functions in a module on one core, in NumPy, so that nothing is compiled."""

import numpy as np

from npujax.kernel import ir

OPS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "shr": np.right_shift,
    "minnum": np.minimum,
    "maxnum": np.maximum,
    "maximum": np.maximum,
    "and": np.bitwise_and,
    "not": np.invert,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


class Core:
    """`tiles` has the elements of each tile, by name. `accesses` gets each load and store with its places."""

    def __init__(self, tiles):
        self.tiles = {name: tile.ravel().copy() for name, tile in tiles.items()}
        self.values = {}
        self.accesses = []

    def run_module(self, module, **scalars):
        self.values = {each.holds: scalars[each.name] for each in module.parameters if each.name in scalars}
        self.run(module.body, np.True_)

    def get(self, value):
        return np.array(value.value if isinstance(value, ir.Const) else self.values[value], value.dtype.numpy)

    def define(self, variable, array):
        self.values[variable] = np.broadcast_to(
            np.asarray(array).astype(variable.dtype.numpy), variable.shape
        )

    def run(self, body, mask):
        for statement in body:
            if isinstance(statement, ir.Unstack) and statement.value not in self.values:
                continue
            self.step(statement, [self.get(operand) for operand in statement.operands()], mask)

    def step(self, statement, operands, mask):
        match statement:
            case ir.Instruction():
                self.run(statement.body if statement.is_register_code else (), mask)
            case ir.Where():
                self.run(statement.body, mask & operands[0])
            case ir.If():
                self.run(statement.then if operands[0] else statement.otherwise, mask)
            case ir.For():
                for count, position in enumerate(range(*operands)):
                    self.define(statement.count, count)
                    self.define(statement.result, position)
                    self.run(statement.body, mask)
            case ir.Require():
                assert (operands[0] | ~mask).all(), statement.message
            case ir.Load() | ir.Store():
                self.access(statement, operands, mask)
            case ir.Assign(result=result):
                self.define(result, np.where(mask, operands[0], self.values.get(result, 0)))
            case ir.Unstack():
                entries = np.moveaxis(operands[0], statement.axis, 0)
                for variable, entry in zip(statement.outputs, entries, strict=True):
                    self.define(variable, entry.reshape(variable.shape))
            case _:
                self.define(*statement.results(), computed(statement, operands))

    def access(self, statement, operands, mask):
        tile = self.tiles[statement.view.allocation.name]
        places = operands[0] + operands[1]
        self.accesses.append((statement, places))
        if isinstance(statement, ir.Load):
            self.define(statement.result, tile.take(places, mode="clip"))
        else:
            places, values, mask = np.broadcast_arrays(places, operands[2], mask)
            tile[places[mask]] = values[mask]


def computed(statement, operands):
    match statement:
        case ir.Let() | ir.Cast():
            return operands[0]
        case ir.Apply():
            return OPS[statement.op](*operands)
        case ir.Select():
            return np.where(*operands)
        case ir.Iota():
            return np.indices(statement.result.shape)[statement.axis]
        case ir.CreateMask():
            return np.arange(*statement.result.shape) < operands[0]
        case ir.Call(op="reduce_lanes", attributes={"op": "add", "count": 1}):
            (lanes,) = operands
            while lanes.shape[-1] > 1:
                lanes = lanes[..., ::2] + lanes[..., 1::2]
            return lanes
        case ir.Call(op="move_lanes", attributes={"sources": sources}):
            (lanes,) = map(np.atleast_1d, operands)
            return np.where(np.array(sources) < 0, 0, lanes[..., list(sources)])
    raise NotImplementedError(statement)
