"""Seeded mutations of our own examples. Each is read and planned, which must give a result or an Error."""

import ast
import contextlib
import copy
import csv
import functools
import io
import json
import linecache
import random
import re
import signal
import traceback
import warnings
from pathlib import Path

import npujax
from npujax.cli.sources import open_program
from npujax.sweeps.selection import select
from tests.fusion.layout_graphs import random_glue
from tests.fusion.rewrite_cases import STRUCTURES
from tests.graph.test_reader import DRESSED
from tests.sweeps import test_tables

EXAMPLES = Path(__file__).parents[2] / "examples"
MOST_SECONDS = 10  # of CPU time for one input

_TOKEN = re.compile(r'"[^"\n]*"|[%#@^!][\w.]+|(?<![\d?])[A-Za-z_][\w.]*|-?\d+(?:\.\d+)?|->|\s+|.')
_NUMBERS = ("0", "1", "-1", "2", "3", "7", "33", "0.5", "65536", "2147483648", "9223372036854775808", "1e400")
_STRAYS = (
    *"()[]{}<>,:=?%#\"'\\\n\t\0",
    "",
    "//",
    "\u4e2d",
    "\uff0c",
    "\u00b2",
    "\u0663",
    "nan",
    "None",
    "9" * 5000,
)


def _kind(token):
    return re.sub(r"^-?\d.*", "0", re.sub(r"[A-Za-z_]\w*", "a", re.sub(r"(?<=[%#@^!]).*", "", token)))


def mutated_text(rng, text, donor):
    """Mostly a token gives way to one of its kind, which gets past the grammar to the checks behind it."""
    for _ in range(rng.choice((1, 1, 1, 2, 3))):
        tokens, lines = _TOKEN.findall(text) or [""], text.split("\n")
        at = rng.choice([n for n, token in enumerate(tokens) if token.strip()] or [0])
        old, line, way = tokens[at], rng.randrange(len(lines)), rng.random()
        alike = [token for token in _TOKEN.findall(rng.choice((text, donor))) if _kind(token) == _kind(old)]
        new = rng.choice(_NUMBERS if _kind(old) == "0" and rng.random() < 0.7 else alike or [old])
        if way < 0.35 and new != old:
            text = "".join(new if token == old else token for token in tokens)
        elif way < 0.8:
            tokens[at] = new if way < 0.65 and new != old else rng.choice(_STRAYS) + old * rng.randrange(2)
            text = "".join(tokens)
        elif way < 0.97:
            lines[line : line + rng.randrange(2)] = [rng.choice(["", *lines, *donor.split("\n")])]
            text = "\n".join(lines)
        else:
            text = "".join(tokens[:at])
    return text


def _plan(program):
    shapes = [
        4 if each.shape is None else tuple(n if isinstance(n, int) else 64 for n in each.shape)
        for each in program.parameters()
    ]
    plan = program.plan(*shapes)
    return str(plan), list(map(str, plan.diagnostics))


@functools.cache
def _graphs():
    texts = [path.read_text(encoding="utf-8") for path in sorted(EXAMPLES.glob("*.mlir"))]
    return [*texts, DRESSED, *STRUCTURES.values(), *(random_glue(n, dynamic=n % 2)[0] for n in range(30))]


def try_graph(rng, path):
    path.write_text(mutated_text(rng, rng.choice(_graphs()), rng.choice(_graphs())), encoding="utf-8")
    _plan(npujax.load(path, mode=rng.choice(("source", "compiled"))))


def _device_functions(tree):
    return [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.decorator_list]


@functools.cache
def _kernels():
    """Each example's text and kernel; and the statements and expressions of them all."""
    texts = [path.read_text(encoding="utf-8") for path in sorted(EXAMPLES.glob("*.py"))]
    functions = [(text, node) for text in texts for node in _device_functions(ast.parse(text))]
    outer = [(text, node.name) for text, node in functions if "jit" in ast.unparse(node.decorator_list[0])]
    nodes = [inner for _, node in functions for statement in node.body for inner in ast.walk(statement)]
    odd = "None; 'a'; (); [1, 2]; {1: 2}; ...; True; 1j; pl; pl.simt; pl.DT_FP16; pl.DT_INT4; len; lambda: 0"
    odd += "; f'{1}'"
    nodes += ast.walk(
        ast.parse(f"{odd}; {'; '.join(_NUMBERS)}; 1 << 64; 1 // 0; 2 ** -1; pass; return; break")
    )
    return outer, nodes


def _mutate_tree(rng, tree):
    """Only bodies change: Python never runs those, and the front end reads them."""
    places = [
        (parent, field, number)
        for function in _device_functions(tree)
        for parent in [function, *(node for statement in function.body for node in ast.walk(statement))]
        for field, value in ast.iter_fields(parent)
        if parent is not function or field == "body"
        for number, child in (enumerate(value) if isinstance(value, list) else [(None, value)])
        if isinstance(child, ast.AST) and not isinstance(child, ast.expr_context)
    ]
    parent, field, number = rng.choice(places)
    old = getattr(parent, field) if number is None else getattr(parent, field)[number]
    kind = rng.choice((type(old), type(old).__base__))
    donors = rng.choice((_kernels()[1], _kernels()[1][-80:], list(ast.walk(_device_functions(tree)[0]))))
    operators = [each() for each in kind.__subclasses__() if not each._fields and not each._attributes]
    new = copy.deepcopy(rng.choice(operators or [node for node in donors if isinstance(node, kind)] or [old]))
    if number is None:
        setattr(parent, field, new)
    else:
        getattr(parent, field)[number : number + 1] = rng.choice(([new], [new], [new, old], []))


def try_kernel(rng, path):
    text, name = rng.choice(_kernels()[0])
    while True:
        tree = ast.parse(text)
        with contextlib.suppress(SyntaxError, ValueError, IndexError):  # Python's own refusals prove nothing
            for _ in range(rng.choice((1, 1, 2, 3))):
                _mutate_tree(rng, tree)
            compile(mutant := ast.unparse(tree), str(path), "exec")
            break
    path.write_text(mutant, encoding="utf-8")
    linecache.clearcache()
    _plan(open_program(f"{path}:{name}", None, {"block_dim": 2}))


def try_table(rng, path):
    grid = [list(row) for row in rng.choice((test_tables.PYPTO, test_tables.TTK))]
    donor = " ".join(cell for row in (*test_tables.PYPTO, *test_tables.TTK) for cell in row)
    row = rng.choice(grid[1:])
    column = rng.randrange(len(row))
    row[column] = mutated_text(rng, row[column], donor) if rng.random() < 0.9 else rng.choice(grid[1])
    csv.writer(text := io.StringIO()).writerows(grid)
    content = text.getvalue() if rng.random() < 0.85 else mutated_text(rng, text.getvalue(), donor)
    path.write_text(content, encoding="utf-8")
    select(test_tables.RMS_NORM, path)


def try_document(rng, path):
    document = json.loads(json.dumps(rng.choice((test_tables.ATK, test_tables.MSOPST))))
    holders = [document]
    for holder in holders:
        values = holder.values() if isinstance(holder, dict) else holder
        holders += [value for value in values if isinstance(value, dict | list)]
    holder = rng.choice(holders)
    key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
    odd = (None, True, "", "a", -1, 0.5, 2**70, [], {}, [[]], [None], *_NUMBERS)
    holder[key] = copy.deepcopy(rng.choice(rng.choice((odd, holders))))
    text = json.dumps(document, indent=1)
    path.write_text(text if rng.random() < 0.7 else mutated_text(rng, text, text), encoding="utf-8")
    select(test_tables.RMS_NORM, path)


PARSERS = {"mlir": try_graph, "py": try_kernel, "csv": try_table, "json": try_document}


class Hang(BaseException):
    """No `except Exception` of the package may swallow it."""


def _hang(*_):
    raise Hang


def outcome(suffix, seed, folder):
    """Either "result", "refusal", or the place and kind of the failure. The input stays in `folder`."""
    earlier = signal.signal(signal.SIGPROF, _hang)
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    try:
        with warnings.catch_warnings(action="ignore"):
            PARSERS[suffix](random.Random(f"{suffix}{seed}"), folder / f"mutant.{suffix}")
    except npujax.Error as refusal:
        assert str(refusal)
        return "refusal"
    except (Exception, Hang) as problem:
        frames = traceback.extract_tb(problem.__traceback__)
        last = next(
            (frame for frame in reversed(frames) if "npujax" in Path(frame.filename).parts), frames[-1]
        )
        return f"{type(problem).__name__} at {last.filename}:{last.lineno}: {last.line}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, earlier)
    return "result"
