"""The ways to deal items to threads. Each takes the source for item `j`, in which `SKIP` ends that item."""

import numpy as np

from tests.simt.random_kernels.draft import WARP, lines, nested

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


def _along_rows(draft, body, groups, size):
    """Return the source with which `size` threads go along `row` and add up `total`, and the rows' number."""
    length = max(2, draft.one_of(size // 2, size, size + 5, 2 * size, draft.items // groups))
    item = lines(
        f"j = row * {length} + column",
        nested(f"if j < {draft.count}:", f"total += {draft.floats()}[j]", _in_loop(body)),
    )
    columns = nested(f"for column in pl.range(t % {size}, {length}, {size}):", item)
    return lines("total = 0.0", columns), (draft.items + length) // length


def warp_to_a_row(draft, body):
    warps = draft.lanes // WARP
    along_row, rows = _along_rows(draft, body, warps, WARP)
    store = nested(f"if t % {WARP} == 0:", f"{draft.output(rows)}[row] = total")
    header = f"for row in pl.range(i // {WARP}, {rows}, {warps}):"
    return nested(header, along_row, "total = simt.warp_reduce_add(total)", store)


def block_to_a_row(draft, body):
    along_row, rows = _along_rows(draft, body, draft.blocks, draft.threads)
    store = nested("if t == 0:", f"{draft.output(rows)}[row] = ub[0, 0]")
    header = f"for row in pl.range(b, {rows}, {draft.blocks}):"
    return nested(header, along_row, _sum_in_ub(draft, "total"), store, "simt.syncthreads()")


def _sum_in_ub(draft, value):
    """Return source in which all threads of a block meet, and add up their values in UB."""
    draft.ub = ((draft.threads + 7) // 8 * 8, np.float32)
    half = 1 << (draft.threads - 1).bit_length() - 1
    stage = f"""
        if t < span and t + span < {draft.threads}:
            ub[0, t] = ub[0, t] + ub[0, t + span]
        simt.syncthreads()
        """
    tree = draft.one_of(
        nested(f"for level in pl.range({half.bit_length()}):", f"span = {half} >> level", stage),
        lines(f"span = {half}", nested("while span > 0:", stage, "span //= 2")),
        lines(f"span = {half}", stage),
    )
    return lines(f"ub[0, t] = {value}", "simt.syncthreads()", tree)


def block_reduction(draft):
    """Return source for the start of a kernel, which is no walk."""
    total = _sum_in_ub(draft, f"{draft.floats(draft.lanes)}[i]")
    place = draft.one_of(0, f"{draft.threads - 1} - t", "t // 2")
    return lines(total, f"{draft.output(draft.lanes)}[i] = ub[0, {place}]", "simt.syncthreads()")


# With the most items that each gives to a thread.
WALKS = {
    grid_stride: 7,
    one_item: 1,
    early_return: 1,
    block_chunks: 5,
    several_items: 4,
    two_dimensions: 3,
    while_stride: 6,
    warp_to_a_row: 4,
    block_to_a_row: 4,
}
