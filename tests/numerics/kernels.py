"""Small kernels as MLIR text, for tests that need one of a certain form."""

from tests.model.graph import Split

DEVICE = "attributes {hacc.entry, hacc.function_kind = #hacc.function_kind<DEVICE>}"


def tensor(shape, element):
    return f"tensor<{''.join(f'{size}x' for size in shape)}{element}>"


def kernel(parameters, result, *lines):
    """A kernel whose arguments are %a, %b, ... and that returns %result; %empty has its type."""
    signature = ", ".join(f"%{name}: {type_}" for name, type_ in zip("abc", parameters, strict=False))
    body = [f"%empty = tensor.empty() : {result}", *lines, f"return %result : {result}"]
    return "\n  ".join([f"func.func @kernel({signature}) -> {result} {DEVICE} {{", *body]) + "\n}\n"


def reduce_kernel(shape, axes, element="f32", combiner="addf", start="0.0"):
    """Reduce %a from the constant `start`; from a second argument if that is "%b", or from "%empty"."""
    source = tensor(shape, element)
    result = tensor([size for axis, size in enumerate(shape) if axis not in axes], element)
    lines = []
    if not start.startswith("%"):
        lines.append(f"%start = arith.constant {start} : {element}")
        lines.append(f"%init = linalg.fill ins(%start : {element}) outs(%empty : {result}) -> {result}")
    operands = f"ins(%a : {source}) outs({'%init' if lines else start} : {result})"
    lines.append(f"%result = linalg.reduce {{arith.{combiner}}} {operands} dimensions = {list(axes)}")
    return kernel([source, result] if start == "%b" else [source], result, *lines)


def one_op_kernel(op, shape, sources, target):
    """`op` is a name and attributes, such as `hfusion.cast {...}`."""
    types, result = [tensor(shape, source) for source in sources], tensor(shape, target)
    names = ", ".join(f"%{name}" for name in "abc"[: len(types)])
    return kernel(
        types, result, f"%result = {op} ins({names} : {', '.join(types)}) outs(%empty : {result}) -> {result}"
    )


def split_from_tiling(key, tile_sizes, axes, cores=1):
    """How a tiling cuts a reduce over `axes` whose input is the anchor."""
    return Split({axis: tile_sizes[axis] for axis in axes if axis <= key}, cores)
