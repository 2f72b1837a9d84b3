"""What a kernel does with item `j`. Each action returns source, and adds the tensors that it names."""

import numpy as np

from tests.simt.random_kernels.draft import I32, lines, nested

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


def in_place_with_nans(draft):
    """Updates that must not be made twice, where a few special floats call for the exact path."""
    out = draft.output()
    x = draft.floats()
    draft.put_special_floats(draft.tensors[out])
    draft.put_special_floats(draft.tensors[x])
    place = draft.one_of("j", "j", f"{draft.items - 1} - j")
    return draft.one_of(
        lambda: f"{out}[{place}] = {out}[{place}] * 0.5 + {x}[j]",
        lambda: f"u = {out}[{place}]\n{out}[{place}] = {x}[j] * 0.5\n{draft.target()} = u * 3.0",
        lambda: nested(f"if {out}[{place}] < {x}[j]:", f"{out}[{place}] -= 0.25"),
        lambda: nested(f"if {x}[j] * 0.5 {draft.one_of('> 0.0', '!= 0.0', '== 0.0')}:", f"{out}[j] = 1.0"),
    )()


def reversed_stores(draft):
    width = draft.width
    rows = draft.extent(f"j // {width}")
    row = draft.one_of(f"j // {width}", f"({rows - 1} - j // {width})")
    column = f"({width - 1} - j % {width})"
    place = draft.one_of(
        f"{draft.items - 1} - j",
        f"{2 * draft.items} - 2 * j",
        f"{row} * {width + draft.one_of(0, 0, 2)} + {column}",
        f"{column} * {rows} + {row}",
    )
    store = f"{draft.target(place)} = {draft.load(draft.one_of('j', 'j', place))} + 1.0"
    return nested(f"if {draft.condition()}:", store) if draft.chance(0.3) else store


def spaced_stores(draft):
    """Stores at fixed distances, which are mostly even. One may have a condition, or be read back."""
    parts = draft.between(2, 6)
    gap = draft.one_of(1, 1, 2, draft.items)
    offsets = gap * np.arange(parts)
    offsets[-1] += draft.one_of(0, 0, 0, gap)
    pitch = 1 if gap == draft.items else int(offsets[-1]) + draft.one_of(1, 1, gap, 3, 0)
    out = draft.output(draft.items * pitch + offsets[-1])
    cells = [f"{out}[j * {pitch} + {offset}]" for offset in draft.rng.permutation(offsets)]
    stores = [f"{cell} = u + {number}.5" for number, cell in enumerate(cells)]
    stores[-1] = draft.one_of(
        *[stores[-1]] * 3,
        nested(f"if {draft.condition()}:", stores[-1]),
        lines(f"u += {cells[0]}", stores[-1]),
    )
    return lines(f"u = {draft.load()}", *stores)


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


def flat_rows(draft):
    """A row from data in a flat index. One may be so large that 32 bits wrap, or stick out of the tensor."""
    width = draft.one_of(4, 6, 8, 12, 12, 16)
    is_row_per_item = draft.chance(0.4)
    row, column = ("j", "k") if is_row_per_item else (f"j // {width}", f"j % {width}")
    rows = draft.extent(row)
    dtype = draft.one_of(np.int32, np.int32, np.int64, np.uint32)
    places = draft.rng.choice(rows, rows, replace=draft.chance(0.5)).astype(dtype)
    if draft.chance(0.4):
        places[draft.between(0, rows - 1)] += draft.one_of(2**32 // width, 2**32 if dtype is np.int64 else 0)
    index = draft.one_of(
        f"r * {width} + {column}",
        f"r * {width} + {width - 1} - {column}",
        f"simt.cast(r, {I32}) * pl.const({width}, {I32}) + simt.cast({column}, {I32})",
        f"simt.cast(r * {width}, {I32}) + {column}",
    )
    before, after = draft.one_of(*[(0, 0)] * 4, (0, 1), (1, 0))  # the cells that the tensor lacks
    element = f"{draft.output(rows * width - before - after)}[{index}{' - 1' if before else ''}]"
    value = f"{draft.floats(rows, width)}[{row}, {column}]"
    access = draft.one_of(
        f"{draft.output(rows, width)}[{row}, {column}] = {element} * 2.0",
        f"{element} = {value}",
        f"{element} += {value}",
        f"simt.atomic_add({element}, {value})",
    )
    if is_row_per_item:
        access = nested(f"for k in pl.range({width}):", access)
    return lines(f"r = {draft.add('m', places)}[{row}]", access)


def function_calls(draft):
    """Calls of functions, which may return early, from inside a loop, or after a store."""
    x = draft.floats(draft.items + 4)
    out = draft.output()
    scaled = draft.function("a", "return a * 0.5 + 1.0")
    body = draft.one_of(
        f"return {scaled}(a) * x[at]",
        "if a > 0.0:\n    return a * 2.0\nreturn x[at + 1]",
        "if at % 3 == 0:\n    return a\nelse:\n    return -a",
        "for k in pl.range(4):\n    if x[at + k] > a:\n        return x[at + k]\nreturn a",
        f"if a < -0.5:\n    return 0.0\nout[at] = a\nreturn {scaled}(a)",
        "c = a\nif x[at] > 0.0:\n    c = a + 1.0\nreturn c",
    )
    called = draft.function("a, at, x, out", body)
    place = draft.function("at", f"return {draft.one_of('at', f'{draft.items - 1} - at', 'at // 2')}")
    # The first value of `v` is replaced unread, or read first, or kept by the lanes that skip.
    between = draft.one_of("", "u += v", nested(f"if {draft.condition()}:", "SKIP"))
    return lines(
        f"u = {draft.load()}\nv = {x}[j]",
        between,
        f"v = {called}(u, {place}(j), {x}, {out})",
        f"{draft.target()} = v",
    )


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
