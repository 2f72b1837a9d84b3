"""What a kernel does with item `j`. Each function returns source, and adds the tensors that it names."""

import numpy as np

from tests.simt.random_kernels.draft import lines, nested

I32 = "pl.DT_INT32"
HARD_TO_CAST = [np.nan, np.inf, 0.5, 1.5, 2.5, 0.49999997, 8388607.5, 1e-40, 3e38]
HARD_TO_CAST += [2.0**bits * scale for bits in (7, 8, 15, 31, 32, 63, 64) for scale in (1, 1 - 2**-24)]


def divided_indices(draft):
    first = draft.divided()
    second = draft.divided(draft.one_of("j", first))
    place = draft.one_of("j", "j", draft.divided())
    return f"{draft.target(place)} = {draft.load(first)} * {draft.load(second)} + {draft.load()}"


def matrix_indices(draft):
    """Rows and columns as two indices of a tensor, and as numbers."""
    width = draft.width
    rows = draft.extent(f"j // {width}")
    source = draft.one_of(f"{draft.floats(rows, width)}[r, q]", f"{draft.floats(width, rows)}[q, r]")
    target = draft.one_of(f"{draft.output(rows, width + 1)}[r, q]", f"{draft.output(width, rows)}[q, r]")
    return f"""
        r = j // {width}
        q = {draft.one_of(f"j % {width}", f"j - r * {width}")}
        {target} = {source} * {draft.floats(rows)}[r] + (q - r)
        """


def clamped_neighbours(draft):
    terms = [draft.load(draft.shifted(draft.one_of("j", "j", draft.divided()))) for _ in range(2)]
    return f"{draft.target(draft.one_of('j', 'j', draft.shifted()))} = {terms[0]} - {terms[1]} * 0.3"


def guarded_neighbours(draft):
    x = draft.floats()
    width = draft.width
    last = draft.items - 1
    before = draft.one_of(("j > 0", 1), (f"j % {width} > 0", 1), (f"j // {width} >= 1", width))
    after = draft.one_of((f"j < {last}", 1), (f"j + {width} <= {last}", width))
    return f"""
        u = {x}[j - {before[1]}] if {before[0]} else 0.0
        if {after[0]}:
            u += {x}[j + {after[1]}]
        {draft.target()} = u - {x}[j]
        """


def gather(draft):
    rows = draft.between(1, 40)
    width = draft.width
    m = draft.integers(0, rows)
    element = draft.one_of(
        f"{draft.floats(rows)}[{m}[j]]",
        f"{draft.floats(rows, width)}[{m}[j // {width}], j % {width}]",
        f"{draft.floats(rows * width)}[{m}[j // {width}] * {width} + j % {width}]",
        f"{draft.floats(rows)}[simt.min({m}[j] * 2, {rows - 1})]",
    )
    return f"{draft.target()} = {element}"


def _bad_places(draft, size):
    """Add a tensor of indices below `size`, all but one. Return its name and the item that has that one."""
    m = draft.integers(0, size)
    item = draft.one_of(0, draft.items - 1, draft.between(0, draft.items - 1))
    draft.tensors[m][item] = draft.one_of(-1, size, size, -size, 2**31 - 1, -(2**31))
    return m, item


def _any_access(draft, size, index):
    """Return a load, store or atomic at an index, or along the row that it names."""
    column = f"j % {draft.width}"
    return draft.one_of(
        lambda: f"{draft.target()} = {draft.floats(size)}[{index}]",
        lambda: f"{draft.target()} = {draft.floats(size, draft.width)}[{index}, {column}] * 2.0",
        lambda: f"{draft.integers(0, 9)}[j] = {draft.integers(0, 9, size)}[{index}]",
        lambda: f"{draft.target()} = 1.0 if {draft.floats(size)}[{index}] > 0.0 else 2.0",
        lambda: f"u = {draft.floats(size)}[{index}]\n{draft.target()} = 1.0",
        lambda: f"{draft.output(size)}[{index}] = {draft.load()}",
        lambda: f"simt.atomic_add({draft.output(size)}[{index}], {draft.load()})",
    )()


def bad_data_index(draft):
    size = draft.between(2, 50)
    m, _ = _bad_places(draft, size)
    return _any_access(draft, size, f"{m}[j]")


def masked_bad_data_index(draft):
    size = draft.between(2, 50)
    m, item = _bad_places(draft, size)
    guard = draft.one_of(f"j != {item}", f"0 <= {m}[j] and {m}[j] < {size}")
    return nested(f"if {guard}:", _any_access(draft, size, f"{m}[j]"))


def _overrun(draft):
    """Return an index, a size for which it is out of bounds in few items, and those items."""
    index = draft.one_of("j", "(j - 1)", draft.index())
    values = draft.values_of(index)
    size = max(1, int(values.max()) + int(values.min() < 0))
    return index, size, (values < 0) | (values >= size)


def bad_static_index(draft):
    index, size, _ = _overrun(draft)
    return _any_access(draft, size, index)


def masked_bad_static_index(draft):
    """Only the data keeps the index in bounds."""
    index, size, is_outside = _overrun(draft)
    m = draft.integers(0, 3)
    draft.tensors[m][is_outside] = 0
    return nested(f"if {m}[j] != 0:", _any_access(draft, size, index))


def branch_stores(draft):
    """Stores in the arms of a branch, mostly to one address."""
    usual = draft.one_of("j", "j", "j", draft.index())
    other = draft.one_of(usual, usual, f"{usual} + 1", draft.index())
    out = draft.output(max(draft.extent(usual), draft.extent(other)))

    def arm():
        store = f"{out}[{draft.one_of(usual, usual, other)}] = u * {draft.between(2, 9)}.1"
        return draft.one_of(
            *[store] * 4,
            f"{store}\nSKIP",
            f"{store}\nu = {out}[{usual}] + 1.0",
            f"u += {out}[{other}]\n{store}",
            f"{store}\n{out}[{usual}] = 0.5",
            nested("if u > 0.3:", store),
            "u = -u",
        )

    arms = [nested(f"if {draft.condition()}:", arm())]
    if draft.chance(0.4):
        arms.append(nested(f"elif {draft.condition()}:", arm()))
    arms.append(nested("else:", arm()) if draft.chance(0.8) else arm())
    after = f"{draft.target()} = u + {out}[{usual}]" if draft.chance(0.3) else ""
    return lines(f"u = {draft.load()}", *arms, after)


def in_place(draft):
    place = draft.one_of("j", "j", draft.index())
    source = draft.one_of(place, place, draft.shifted(place), draft.divided(place))
    out = draft.output(max(draft.extent(place), draft.extent(source)))
    update = f"{out}[{place}] = {out}[{source}] * 0.7 + {draft.load(draft.index())}"
    condition = draft.one_of(f"{out}[{place}] > 0.0", draft.condition())
    return draft.one_of(
        update, update, nested(f"if {condition}:", update), f"if {condition}:\n    SKIP\n{update}"
    )


def row_stores(draft):
    """Several stores to the parts of a row, which may leave a gap or overlap."""
    parts = draft.between(2, 4)
    width = draft.width
    rows = draft.extent(f"j // {width}")
    out = draft.output(rows * width * parts)
    place = draft.one_of(
        f"j * {parts} + PART",
        f"j // {width} * {width * parts} + PART * {width} + j % {width}",
        f"PART * {draft.items} + j",
    )
    chosen = draft.rng.choice(parts, parts, replace=draft.chance(0.3))
    stores = [f"{out}[{place.replace('PART', str(part))}] = u + {n}.5" for n, part in enumerate(chosen)]
    return lines(f"u = {draft.load()}", *stores)


def _shared_place(draft):
    """Return an index that several items have, and the size that it needs."""
    if draft.chance(0.5):
        size = draft.one_of(1, 7, draft.items)
        return f"{draft.integers(0, size)}[j]", size
    index = draft.one_of(f"j // {draft.divisor()}", f"j % {draft.divisor()}", draft.index())
    return index, draft.extent(index)


def colliding_stores(draft):
    index, size = _shared_place(draft)
    store = f"{draft.output(size)}[{index}] = {draft.load()}"
    return nested(f"if {draft.condition()}:", store) if draft.chance(0.4) else store


def atomics(draft):
    index, size = _shared_place(draft)
    if draft.chance(0.5):
        op = draft.one_of("add", "add", "add", "max", "min", "exch")
        call = f"simt.atomic_{op}({draft.output(size)}[{index}], {draft.load()})"
    else:
        op = draft.one_of("add", "add", "sub", "max", "xor", "exch")
        value = draft.one_of("1", f"{draft.integers(-99, 99)}[j]")
        call = f"simt.atomic_{op}({draft.integers(0, 9, size)}[{index}], {value})"
    statement = f"{draft.target()} = {call} * 1.0" if draft.chance(0.4) else call
    return nested(f"if {draft.condition()}:", statement) if draft.chance(0.3) else statement


def _constant_loop(draft, trips):
    start = draft.one_of(0, 0, 1)
    step = draft.one_of(1, 1, 2)
    stop = start + trips * step
    x = draft.floats(draft.items * stop if trips < 10 else draft.items + stop)
    places = [f"j * {stop} + k", f"k * {draft.items} + j"] if trips < 10 else []
    element = f"{x}[{draft.one_of('j + k', 'k', *places)}]"
    statement = draft.one_of(
        lambda: f"u = u * 0.9 + {element}",
        lambda: f"u, v = v, u + {element}",
        lambda: f"if {element} > u:\n    u = {element}\n    p = k",
        lambda: f"if j + k < {draft.items}:\n    u += {element}",
        lambda: f"if k == {start + step}:\n    continue\nu += {element} * p\np += 2",
        lambda: f"u += {element}\nif u > 1.0:\n    break",
        lambda: f"u += {element}\n{draft.output(draft.items, min(stop, 9))}[j, k % 9] = u",
    )()
    loop = nested(f"for k in pl.range({start}, {stop}, {step}):", statement)
    return lines("u = 0.0\nv = 1.0\np = 0", loop, f"{draft.target()} = u - v + p")


def short_loop(draft):
    return _constant_loop(draft, draft.between(1, 9))


def long_loop(draft):
    return _constant_loop(draft, draft.one_of(16, 17, 33, 70))


def row_scatter(draft):
    """Rows go where the data says. Some may go to one place, and a negative place skips its row."""
    width = draft.width
    is_row_per_item = draft.chance(0.3) and width <= 8
    rows = draft.items if is_row_per_item else draft.extent(f"j // {width}")
    slots = rows + draft.between(0, 3)
    places = draft.rng.choice(slots, rows, replace=draft.chance(0.6)).astype(np.int32)
    skips = draft.chance(0.5)
    if skips:
        places[draft.rng.random(rows) < 0.3] = -1
    row, column = ("j", "k") if is_row_per_item else (f"j // {width}", f"j % {width}")
    if draft.chance(0.5):
        element = f"{draft.output(slots, width + draft.one_of(0, 0, 2))}[r, {column}]"
    else:
        element = f"{draft.output(slots * width)}[r * {width} + {column}]"
    value = f"{draft.floats(rows, width)}[{row}, {column}]"
    store = draft.one_of(
        *[f"{element} = {value}"] * 3, f"{element} += {value}", f"simt.atomic_add({element}, {value})"
    )
    if is_row_per_item:
        store = nested(f"for k in pl.range({width}):", store)
    if skips:
        store = draft.one_of(nested("if r >= 0:", store), lines("if r < 0:\n    SKIP", store))
    return lines(f"r = {draft.add('m', places)}[{row}]", store)


def _lengths(draft, most):
    """Add the number of iterations for each item, and return the source for this item's."""
    return f"{draft.integers(-1, most + 1)}[j]"


def data_trips(draft):
    most = draft.one_of(3, 9, 20)
    x = draft.floats(draft.items + most)
    leave = draft.one_of(
        "", "", "if u > 1.5:\n    break", "if u > 2.5:\n    return", "if u < 0.0:\n    continue"
    )
    header = (
        f"for k in pl.range({draft.one_of(0, 'j % 3')}, {_lengths(draft, most)}, {draft.one_of(1, 1, 2)}):"
    )
    return lines("u = 0.0", nested(header, f"u += {x}[j + k]", leave, "u *= 0.9"), f"{draft.target()} = u")


def counted_while(draft):
    most = draft.one_of(3, 6, 18)
    step = draft.one_of(1, 1, 2, 3)
    x = draft.floats(draft.items + most + 1)
    bound = draft.one_of(most, f"j % {most}", _lengths(draft, most))
    first, header, advance = draft.one_of(
        (0, f"while k < {bound}:", f"k += {step}"),
        ("j % 2", f"while k <= {bound}:", f"k += {step}"),
        (0, f"while k + {step} <= {bound}:", f"k += {step}"),
        (f"{bound} + 0", "while k > 0:", f"k -= {step}"),
        (0, f"while k != {most // step * step}:", f"k += {step}"),
        (0, f"while k < {bound} and {x}[j + k] < 1.0:", f"k += {step}"),
        (0, f"while u < 1.0 and k < {bound}:", f"k += {step}"),
        (0, f"while True:\n    if k >= {bound}:\n        break", f"k += {step}"),
    )
    leave = draft.one_of("", "", "if u > 1.2:\n    break", "if u > 2.5:\n    return")
    draft.while_steps += most // step
    loop = nested(header, f"u += {x}[j + k]", leave, advance)
    return lines(f"u = 0.0\nk = {first}", loop, f"{draft.target()} = u{draft.one_of('', ' + k')}")


def wrapping_while(draft):
    """A loop that looks counted, but whose counter wraps or stands still in one item. It still ends."""
    dtype, first, bound, step = draft.one_of(
        (np.int32, 2**31 - 3, 2**31 - 1, 3),
        (np.uint32, 2**32 - 2, 2**32 - 1, 2),
        (np.uint32, 2, 5, 2**32 - 1),
        (np.int32, 7, 5, 0),
        (np.int32, 0, 5, -1),
    )
    table = np.tile(np.array([0, 5, 2], dtype), (draft.items, 1))
    table[draft.between(0, draft.items - 1)] = (first, bound, step)
    m = draft.add("m", table)
    draft.while_steps += 4
    return f"""
        p = 0
        c, stride = {m}[j, 0], {m}[j, 2]
        while c < {m}[j, 1] and p < 4:
            p += 1
            c += stride
        {draft.integers(0, 9)}[j] = simt.cast(c + p, {I32})
        """


def uncounted_while(draft):
    size = draft.between(2, 30)
    x = draft.add("x", np.sort(draft.rng.standard_normal(size, dtype=np.float32)))
    binary_search = f"""
        p, q = 0, {size}
        while p < q:
            r = (p + q) // 2
            if {x}[r] < u:
                p = r + 1
            else:
                q = r
        """
    halving = f"p, q = 0, {draft.one_of('j % 50', '32')}\nwhile q > 0:\n    p += q\n    q //= 2"
    test_at_end = "p = 0\nwhile True:\n    u *= 1.7\n    p += 1\n    if p >= j % 5:\n        break"
    draft.while_steps += 5
    loop = draft.one_of(binary_search, halving, test_at_end)
    return lines(f"u = {draft.load()}", loop, f"{draft.target()} = u + p")


def float_to_integer(draft):
    source, target = draft.one_of(
        *[(np.float32, name) for name in ("INT32", "INT32", "INT32", "UINT32", "INT64", "UINT64")],
        *[(np.float16, name) for name in ("INT32", "INT16", "UINT8", "INT8")],
    )
    modes = ["TRUNC"] if target.endswith("8") else ["TRUNC", "RINT", "FLOOR", "CEIL"]
    if target.endswith(("32", "64")):
        modes.append("ROUND")
    values = draft.rng.integers(-600, 600, draft.items) / 4
    for _ in range(draft.one_of(0, 1, 1, 20)):
        values[draft.between(0, draft.items - 1)] = draft.one_of(*HARD_TO_CAST) * draft.one_of(1, -1)
    with np.errstate(over="ignore"):
        x = draft.add("x", values.astype(source))
    value = draft.one_of(f"{x}[j]", f"{x}[j]", f"{x}[j] + {x}[j]")
    out = draft.integers(0, 9, draft.items, 2)
    cast = f"""
        whole = simt.cast({value}, pl.DT_{target}, mode=pl.RoundMode.CAST_{draft.one_of(*modes)})
        {out}[j, 0] = simt.cast(whole, {I32})
        {out}[j, 1] = simt.cast(whole >> 32, {I32})
        """
    return nested(f"if {draft.condition()}:", cast) if draft.chance(0.3) else cast


def warp_reduction(draft):
    reduced = f"u = simt.warp_reduce_{draft.one_of('add', 'add', 'max', 'min')}({draft.load(draft.index())})"
    store = draft.one_of(
        lambda: f"{draft.target()} = u",
        lambda: nested("if t % 32 == 0:", f"{draft.target('j // 32')} = u"),
        lambda: nested("if t % 32 == 0:", f"simt.atomic_add({draft.output(1)}[0], u)"),
    )()
    return nested(f"if {draft.condition()}:", reduced, store) if draft.chance(0.3) else lines(reduced, store)


def block_reduction(draft):
    """Return source for the start of a kernel, where all threads of a block meet and add up a row in UB."""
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
    place = draft.one_of(0, f"{draft.threads - 1} - t", "t // 2")
    first = f"ub[0, t] = {draft.floats(draft.lanes)}[i]\nsimt.syncthreads()"
    return lines(first, tree, f"{draft.output(draft.lanes)}[i] = ub[0, {place}]")


ACTIONS = [
    divided_indices,
    branch_stores,
    counted_while,
    row_scatter,
    float_to_integer,
    short_loop,
    clamped_neighbours,
    bad_data_index,
    matrix_indices,
    atomics,
    masked_bad_static_index,
    guarded_neighbours,
    in_place,
    data_trips,
    gather,
    row_stores,
    bad_static_index,
    colliding_stores,
    long_loop,
    warp_reduction,
    masked_bad_data_index,
    wrapping_while,
    uncounted_while,
]
# A second action is one of these, since a fault would hide the first one's results.
SECOND_ACTIONS = [each for each in ACTIONS if each not in (bad_data_index, bad_static_index, wrapping_while)]
