"""The ways to deal items to threads. Each takes the source for item `j`, in which `SKIP` ends that item."""

from tests.simt.random_kernels.draft import lines, nested

GLOBAL_U32 = "simt.block_idx().x * simt.block_dim().x + simt.thread_idx().x"
STRIDE_U32 = "simt.grid_dim().x * simt.block_dim().x"


def _rounds(draft):
    return (draft.items + draft.lanes - 1) // draft.lanes


def _in_loop(body):
    return body.replace("SKIP", "continue")


def grid_stride(draft, body):
    first, stride = draft.one_of(("i", draft.lanes), (GLOBAL_U32, STRIDE_U32))
    return nested(f"for j in pl.range({first}, {draft.count}, {stride}):", _in_loop(body))


def one_item(draft, body):
    first = f"j = {draft.one_of('i', 'i', GLOBAL_U32)}"
    return lines(first, nested(f"if j + 0 < {draft.count}:", body.replace("SKIP", "return")))


def early_return(draft, body):
    return lines("j = i", nested(f"if j >= {draft.count}:", "return"), body.replace("SKIP", "return"))


def block_chunks(draft, body):
    rounded_up = f"({draft.count} + {draft.blocks - 1}) // {draft.blocks}"
    chunk = draft.one_of(rounded_up, _rounds(draft) * draft.threads)
    bounds = f"b * chunk + t, simt.min(b * chunk + chunk, {draft.count} + 0), {draft.threads}"
    return lines(f"chunk = {chunk}", nested(f"for j in pl.range({bounds}):", _in_loop(body)))


def several_items(draft, body):
    rounds = _rounds(draft)
    item = draft.one_of(
        f"i * {rounds} + e", f"(b * {rounds} + e) * {draft.threads} + t", f"e * {draft.lanes} + i"
    )
    guarded = draft.one_of(
        nested(f"if j < {draft.count}:", _in_loop(body)),
        lines(nested(f"if j >= {draft.count}:", draft.one_of("continue", "break", "return")), _in_loop(body)),
    )
    return nested(f"for e in pl.range({rounds}):", f"j = {item}", guarded)


def two_dimensions(draft, body):
    down = draft.one_of(2, 4)
    across = draft.threads // down
    draft.block_shape = (across, down)
    rows = f"({draft.count} + {draft.width - 1}) // {draft.width}"
    item = lines(f"j = row * {draft.width} + column", nested(f"if j < {draft.count}:", _in_loop(body)))
    columns = nested(f"for column in pl.range(simt.thread_idx().x, {draft.width}, {across}):", item)
    first_row = f"b * {down} + simt.thread_idx().y"
    return nested(f"for row in pl.range({first_row}, {rows}, {draft.blocks * down}):", columns)


def while_stride(draft, body):
    """A grid-stride loop as a counted `while`. Sometimes the counter's final value is stored."""
    count = draft.count
    first, header, step = draft.one_of(
        ("i", f"while at < {count}:", f"at += {draft.lanes}"),
        ("i", f"while {count} - 1 >= at:", f"at = {draft.lanes} + at"),
        (GLOBAL_U32, f"while at < {count} + 0:", f"at += {STRIDE_U32}"),
        ("simt.cast(i, pl.DT_INT32)", f"while at < {count}:", f"at += pl.const({draft.lanes}, pl.DT_INT32)"),
        ("i", f"while True:\n    if at >= {count}:\n        break", f"at += {draft.lanes}"),
        (f"{count} - 1 - i", "while at >= 0:", f"at -= {draft.lanes}"),
    )
    loop = draft.one_of(
        nested(header, "j = at", step, _in_loop(body)),
        nested(header, "j = at", body.replace("SKIP", f"{step}; continue"), step),
    )
    draft.while_steps += 1
    after = (
        f"{draft.integers(0, 9, draft.lanes)}[i] = simt.cast(at, pl.DT_INT32)" if draft.chance(0.4) else ""
    )
    return lines(f"at = {first}", loop, after)


# With the most items that each gives to a thread.
WALKS = {
    grid_stride: 7,
    one_item: 1,
    early_return: 1,
    block_chunks: 5,
    several_items: 4,
    two_dimensions: 3,
    while_stride: 6,
}
