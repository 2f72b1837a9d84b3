"""Applies rules until none matches, visiting nodes in the compiler's order, on which the outcome depends."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from npujax.diagnostics import Diagnostic, Error, warning
from npujax.fusion.normalize.editing import Editor, Slot
from npujax.fusion.normalize.terms import Site, Term, kind_of
from npujax.graph.ir import Graph, Node, Value

# A rule returns what replaces the node's results, or None if it does not match.
Rule: TypeAlias = Callable[[Site], Term | Sequence[Term] | None]
# The kinds of node that a rule looks at (see `kind_of`), separated by spaces, and the rule.
Row: TypeAlias = tuple[str, Rule]
Warnings: TypeAlias = list[Diagnostic] | None

_MOST_ROUNDS = 10  # the compiler's limit


class Rules:
    """Of the rules for one node, the first that matches is applied."""

    def __init__(self, *rows: Row) -> None:
        self._rows = [(frozenset(kinds.split()), rule) for kinds, rule in rows]
        self._found: dict[tuple[str, str], list[Rule]] = {}

    def of(self, node: Node) -> list[Rule]:
        key = (node.op, kind_of(node))
        if key not in self._found:
            self._found[key] = [rule for kinds, rule in self._rows if not kinds.isdisjoint(key)]
        return self._found[key]


def rewritten(graph: Graph, rules: Rules, warnings: Warnings = None, *, top_down: bool = False) -> Graph:
    """Also drops dead nodes, and gathers constants at the top. Returns `graph` itself if nothing changes."""
    if any(node.op == "scf.for" for node in graph.nodes):
        graph = in_loop_bodies(graph, lambda body: rewritten(body, rules, warnings, top_down=top_down))
    steps: frozenset[Node] = frozenset()
    for _ in range(_MOST_ROUNDS):
        graph = _with_constants_first(graph)
        editor = Editor(graph, steps)
        if top_down:
            editor.pending = dict.fromkeys(reversed(editor.pending))
        changed = False
        while editor.pending:
            changed |= _visit(editor, editor.pending.popitem()[0], rules, warnings)
        if not changed:
            break
        graph = editor.finished()
        steps = frozenset(slot.node for slot in editor.slots() if not slot.is_written)
    return graph


def in_loop_bodies(graph: Graph, change: Callable[[Graph], Graph]) -> Graph:
    def changed(node: Node) -> Node:
        body = change(node.body) if node.op == "scf.for" and node.body else node.body
        return node if body is node.body else node.replace(body=body)

    nodes = tuple(map(changed, graph.nodes))
    return graph if nodes == graph.nodes else graph.replace(nodes=nodes)


def _visit(editor: Editor, slot: Slot, rules: Rules, warnings: Warnings) -> bool:
    node = slot.node
    if slot.is_erased:
        return False
    if editor.is_dead(node):
        editor.erase(slot)
        return True
    for rule in rules.of(node):
        site = Site(editor, node)
        results = _attempt(rule, site)
        if results is not None:
            _replace(editor, slot, site, results)
            if warnings is not None and slot.is_written:
                warnings += [warning("rewrite", message, node.at) for message in site.cautions]
            return True
    return False


def _attempt(rule: Rule, site: Site) -> list[Value] | None:
    """An op whose replacement would be ill-typed stays as written: the compiler gives no answer for it."""
    try:
        answer = rule(site)
    except Error as problem:
        if problem.diagnostics[0].code not in ("type", "shape"):
            raise
        return None
    if answer is None:
        return None
    results = [answer.value] if isinstance(answer, Term) else [term.value for term in answer]
    return results if _types(results) == _types(site.node.results) else None


def _types(values: Iterable[Value]) -> list[object]:
    return [value.type for value in values]


def _replace(editor: Editor, slot: Slot, site: Site, results: Sequence[Value]) -> None:
    old = slot.node.results
    if tuple(results) == old:  # the rule has changed the node's users, to read what it added
        for node in site.nodes:
            editor.insert(node, slot, is_written=False)
        return
    # A new value takes over the identity of the one that it replaces, and with it the user's name.
    made = {value for node in site.nodes for value in node.results}
    renamed = {new: value for new, value in zip(results, old, strict=True) if new in made}
    for node in site.nodes:
        is_written = slot.is_written and any(value in site.copies for value in node.results)
        node = node.substituted(renamed)
        if not renamed.keys().isdisjoint(node.results):
            node = node.replace(results=tuple(renamed.get(value, value) for value in node.results))
        editor.insert(node, slot, is_written=is_written)
    editor.redirect({value: renamed.get(new, new) for new, value in zip(results, old, strict=True)})
    editor.erase(slot)


def _with_constants_first(graph: Graph) -> Graph:
    """Merge equal constants. Those that are not yet at the top go there, each before all the others."""
    first: dict[object, Node] = {}
    replacements: dict[Value, Value] = {}
    leading: list[Node] = []
    moved: list[Node] = []
    others: list[Node] = []
    for node in graph.nodes:
        if node.op != "arith.constant":
            others.append(node.substituted(replacements) if replacements else node)
        elif (earlier := first.setdefault((node.result.type, node.attrs["value"]), node)) is not node:
            replacements[node.result] = earlier.result
        else:
            (moved if others else leading).append(node)
    if not moved and not replacements:
        return graph
    results = tuple(replacements.get(value, value) for value in graph.results)
    return graph.replace(nodes=(*reversed(moved), *leading, *others), results=results)
