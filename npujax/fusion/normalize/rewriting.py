"""Runs the rules of the normalising passes on the rewrite driver of `layout.editor`.

A rule here does not edit the graph. It builds its replacement at a `Site`, and this module inserts that and
reports the rule's warnings. A rule that gives up halfway thus leaves nothing behind.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from npujax.diagnostics import Diagnostic, Error, warning
from npujax.fusion.layout import joins, reshapes, sizes, slices, transposes
from npujax.fusion.layout.editor import Editor, Rules, Step, joined
from npujax.fusion.normalize import loops
from npujax.fusion.normalize.terms import Site, Term, kind_of
from npujax.graph.bodies import nodes_within
from npujax.graph.ir import Graph, Node, Value
from npujax.graph.ops import OPS
from npujax.graph.passes import with_nodes

# A rule returns what replaces the node's results, or None if it does not match.
Rule: TypeAlias = Callable[[Site], Term | Sequence[Term] | None]
# The kinds of node that a rule looks at (see `kind_of`), separated by spaces, and the rule.
Row: TypeAlias = tuple[str, Rule]
Warnings: TypeAlias = list[Diagnostic] | None


# The folds that MLIR's driver applies during every pass.
_IN_PASSING = joined(
    reshapes.TRIVIAL_RULES, slices.TRIVIAL_RULES, joins.TRIVIAL_RULES, transposes.TRIVIAL_RULES
)
# Tracing a size back to its source is safe only once no expansion can give a result another destination.
TRIVIAL_RULES = joined(sizes.DIM_RULES, _IN_PASSING)


def _kinds_by_name() -> dict[str, list[tuple[str, str]]]:
    """For each name that a row may give, the ops and kinds that it stands for."""
    kinds: dict[str, list[tuple[str, str]]] = {}
    for op, row in OPS.items():
        functions = row.attrs["fun"].choices if "fun" in row.attrs else ()
        for kind in [f"{op.partition('.')[0]}:{fun}" for fun in functions] or [op]:
            for name in {op, kind}:
                kinds.setdefault(name, []).append((op, kind))
    return kinds


_KINDS = _kinds_by_name()


class RuleSet:
    """The rules of one pass. For each node, the first rule that matches is applied."""

    def __init__(self, *rows: Row) -> None:
        self._by_kind: dict[str, list[Rule]] = {}
        self._ops: set[str] = set()
        for kinds, rule in rows:
            for op, kind in (pair for name in kinds.split() for pair in _KINDS[name]):
                self._by_kind.setdefault(kind, []).append(rule)
                self._ops.add(op)

    def concern(self, graph: Graph) -> bool:
        """Whether any node of the graph is of a kind that has rules."""
        return any(kind_of(node) in self._by_kind for node in nodes_within(graph))

    def for_editor(self, warnings: Warnings = None, folds: Rules = TRIVIAL_RULES) -> Rules:
        """Return these rules, followed by `folds`, as a table for `Editor.apply`."""
        inner_steps: set[Step] = set()  # the steps that rules made, which the user did not write

        def visit(editor: Editor, step: Step) -> bool:
            site = None
            for rule in self._by_kind.get(kind_of(step), ()):
                if site is None or site.nodes or site.cautions:  # a failed rule may have left these
                    site = Site(editor, step.node())
                results = _attempt(rule, site)
                if results is not None:
                    is_written = step not in inner_steps
                    added = _replace(editor, step, site, results)
                    inner_steps.update(new for new, is_copy in added if not (is_written and is_copy))
                    if warnings is not None:
                        warnings.extend(
                            warning("rewrite", message, step.at, subcode=subcode)
                            for message, always, subcode in site.cautions
                            if always or is_written
                        )
                    return True
            return False

        return {**folds, **{op: (visit, *folds.get(op, ())) for op in self._ops}}


def rewritten(graph: Graph, rules: RuleSet, warnings: Warnings = None) -> Graph:
    return edited(graph, lambda editor: editor.apply(rules.for_editor(warnings, _IN_PASSING)))


def edited(graph: Graph, edit: Callable[[Editor], None]) -> Graph:
    """Edit the graph, with the bodies of its loops, and gather its constants at the top."""
    flat = loops.opened(graph)
    editor = Editor(flat)
    untouched = editor.edits
    edit(editor)
    return loops.closed_again(_with_constants_first(flat if editor.edits == untouched else editor.graph()))


def _attempt(rule: Rule, site: Site) -> list[Value] | None:
    """Return the rule's replacement for the results; None if it does not match or would be ill-typed."""
    try:
        answer = rule(site)
    except Error:
        return None
    if answer is None:
        return None
    results = [answer.value] if isinstance(answer, Term) else [term.value for term in answer]
    return (
        results if [value.type for value in results] == [value.type for value in site.node.results] else None
    )


def _replace(editor: Editor, step: Step, site: Site, results: Sequence[Value]) -> list[tuple[Step, bool]]:
    """Insert what the rule built. Return each new step, and whether it is a clone of the old one."""
    made = {value for node in site.nodes for value in node.results}
    pairs = zip(results, step.results, strict=True)
    named = {new: Value(old.name, new.type) for new, old in pairs if new in made}

    def renamed(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(named.get(value, value) for value in values)

    added = []
    for node in site.nodes:
        inputs, outs, made_here = map(renamed, (node.inputs, node.outs, node.results))
        new = Step(node.op, inputs, outs, made_here, node.attrs, node.at, node.body)
        editor.insert(new)
        added.append((new, not site.copies.isdisjoint(node.results)))
    for user, number, value in site.rewirings:
        editor.set_operands(user, [*user.operands[:number], value, *user.operands[number + 1 :]])
    for mark in site.spent_marks:
        editor.erase(mark)
    if tuple(results) != step.results:
        editor.replace(step, *renamed(results))
    return added


def _with_constants_first(graph: Graph) -> Graph:
    """Merge equal constants and move them to the top, the last one first, as MLIR does."""
    first: dict[object, Node] = {}
    replacements: dict[Value, Value] = {}
    leading: list[Node] = []
    moved: list[Node] = []
    others: list[Node] = []
    for node in graph.nodes:
        if node.op != "arith.constant":
            others.append(node.substituted(replacements) if replacements else node)
            continue
        earlier = first.setdefault((node.result.type, node.attrs["value"]), node)
        if earlier is not node:
            replacements[node.result] = earlier.result
        elif others:
            moved.append(node)
        else:
            leading.append(node)
    if not moved and not replacements:
        return graph
    return with_nodes(graph, (*reversed(moved), *leading, *others), replacements)
