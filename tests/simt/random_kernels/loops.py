"""The actions that have a loop of their own."""

import numpy as np

from tests.simt.random_kernels.draft import I32, lines, nested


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


def cursor_loop(draft):
    """A loop that moves an index of its own, by even or uneven steps. Lanes may differ in their trips."""
    most = draft.one_of(2, 3, 5, 12)
    trips = draft.one_of(most, most, f"{most} - j % 2", f"{most} - j % 3")
    advance = draft.one_of(
        "p += 1", "p += 2", "p += k % 3", "p += 1 + j % 2", "if k != 1:\n    p += 2", "p += 1 + k // 2 % 2"
    )
    size = (draft.items + 1) * 2 * most
    work = draft.one_of(
        lambda: f"u += {draft.floats(size)}[p]", lambda: f"{draft.output(size)}[p] = {draft.load()} + k"
    )()
    loop = nested(f"for k in pl.range({trips}):", work, advance)
    return lines(f"u = 0.0\np = j * {draft.one_of(1, 2 * most, 2 * most)}", loop, f"{draft.target()} = u + p")


def leading_exit(draft):
    """A loop that first tests whether to leave. Once true, the test may or may not stay so."""
    most = draft.one_of(3, 4, 6)
    test = draft.one_of(
        f"k >= j % {most + 1}", f"j + k >= {draft.items}", f"k == j % {most}", "k + 1 < j % 4", "k < t - 2"
    )
    leave = nested(f"if {test}:", draft.one_of("break", "break", "return"))
    store = f"{draft.output(draft.items, most)}[j, k] = {draft.floats(draft.items + most)}[j + k]"
    return lines(nested(f"for k in pl.range({most}):", leave, store), f"{draft.target()} = 1.0")


def recurrence(draft):
    """Iterations that may read what others have written: in the item's own row, or in its neighbour's."""
    trips = draft.one_of(2, 3, 4, 8)
    pitch = trips + draft.one_of(0, 0, 1, trips)
    out = draft.output((draft.items + 1) * pitch + trips)
    distance = draft.one_of(0, 1, 1, trips - 1, trips, pitch, pitch + 1)
    first, second = draft.one_of((0, distance), (distance, 0))
    update = f"{out}[j * {pitch} + k + {first}] = {out}[j * {pitch} + k + {second}] * 0.5 + {draft.load()}"
    return nested(f"for k in pl.range({trips}):", update)


def colliding_iterations(draft):
    """Iterations and items that share cells, so that their order shows. A test may end a long loop early."""
    trips = draft.one_of(2, 3, 4, 8)
    size = draft.items * 2 + trips * 2
    place = draft.one_of(
        "k", "j + k", "j * 2 + k", "j // 2 + k * 2", "(j + k) % 3", f"{draft.integers(0, 9, size)}[j + k]"
    )
    element = f"{draft.output(size + 9)}[{place}]"
    value = f"{draft.floats(draft.items, trips)}[j, k]"
    store = draft.one_of(
        f"{element} = {value}", f"{element} = {value}", f"simt.atomic_add({element}, {value})"
    )
    if draft.chance(0.25):
        stop = draft.one_of(f"j % {trips}", _lengths(draft, trips))
        return nested("for k in pl.range(1000):", nested(f"if k >= {stop}:", "break"), store)
    return nested(f"for k in pl.range({trips}):", store)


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


def skewed_trips(draft):
    """Most items make few iterations, and a few make many, as in the rows of a sparse matrix."""
    most = 40
    lengths = draft.rng.integers(0, 3, draft.items, dtype=np.int32)
    is_long = draft.rng.random(draft.items) < draft.one_of(0.01, 0.03, 0.2)
    lengths[is_long] = draft.rng.integers(3, most + 1, is_long.sum())
    length = f"{draft.add('m', lengths)}[j]"
    element = f"{draft.floats(draft.items + most)}[j + k]"
    work = draft.one_of(
        lambda: f"u = u * 0.9 + {element}",
        lambda: f"if j % 3 != 1:\n    u += {element}",
        lambda: f"u += {element}\nif u > 4.0:\n    break",
        lambda: f"u += 1.0\n{draft.output(draft.items, most)}[j, k] = {element}",
        lambda: f"u += 1.0\nsimt.atomic_add({draft.integers(0, 9, most)}[k], 1)",
    )()
    loop = nested(f"for k in pl.range({length}):", work)
    if draft.chance(0.3):
        loop = lines("k = 0", nested(f"while k * k < {length} * {length}:", work, "k += 1"))
        draft.while_steps += most
    return lines("u = 0.0", loop, f"{draft.target()} = u")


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
