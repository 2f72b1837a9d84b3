"""Runs the compiler's passes in the order of `-lower-hfusion-pipeline`, up to its scheduler.

`lowered` is the entry point of compiled mode. Where a pass of the compiler would change values by mistake,
npujax keeps the values as written and warns.
"""

import dataclasses

from npujax.diagnostics import Diagnostic, warning
from npujax.fusion.kernels import as_the_pipeline_outlines, into_kernels
from npujax.fusion.layout import (
    flattening,
    interface,
    joins,
    propagation,
    reduces,
    reshapes,
    scalars,
    sizes,
    slices,
    transposes,
    units,
)
from npujax.fusion.layout.editor import Editor, Rules, joined
from npujax.fusion.normalize import legalize_bool, normalized, simplify_ops
from npujax.fusion.normalize.folding import TENSOR_RULES, VALUE_RULES
from npujax.fusion.normalize.rewriting import TRIVIAL_RULES
from npujax.fusion.options import FusionOptions
from npujax.graph.ir import Graph, Module, Node
from npujax.graph.passes import in_breadth_first_order

_FILLS = joined(transposes.FILL_RULES, joins.FILL_RULES)
_UNIT_AXES = joined(units.RULES, reshapes.FILL_RULES, _FILLS, reshapes.COMPOSING_RULES, sizes.EMPTY_RULES)


def lowered(module: Module, options: FusionOptions) -> Module:
    """Return the kernels that the compiler's scheduler receives, and the functions that call them."""
    return into_kernels(laid_out(normalized(module), options), options)


def laid_out(module: Module, options: FusionOptions) -> Module:
    """Run the compiler's passes between normalisation and scheduling."""
    passes = _Passes()
    module = module.with_each(joins.without_marks)
    if not options.multi_kernel:
        module = module.with_each(passes.flattened)
    module = as_the_pipeline_outlines(module, options, passes.tidied).with_each(passes.with_joins_sunk)
    module = legalize_bool(module).with_each(_with_joins_aligned)
    if options.multi_kernel:
        module = module.with_each(lambda graph: passes.flattened(graph, merges_axes=graph.place != "HOST"))
    module = module.with_each(passes.in_final_order)
    return dataclasses.replace(module, warnings=tuple(dict.fromkeys((*module.warnings, *passes.warnings))))


def _rewrite(editor: Editor, rules: Rules) -> None:
    if editor.has(*rules):
        editor.apply(joined(TRIVIAL_RULES, rules))


def _with_joins_aligned(graph: Graph) -> Graph:
    editor = Editor(graph)
    _rewrite(editor, sizes.EMPTY_RULES)
    _rewrite(editor, joins.ALIGNING_RULES)
    return editor.graph()


class _Passes:
    """The passes that may warn. It also remembers which graphs are already folded, to save time."""

    def __init__(self) -> None:
        self.warnings: list[Diagnostic] = []
        self._late_folds = joined(VALUE_RULES.for_editor(self.warnings), TENSOR_RULES)
        self._early_folds = joined(VALUE_RULES.for_editor(self.warnings), reshapes.FILL_RULES, TENSOR_RULES)
        # An editor, and its count of edits at a time when nothing was left to fold.
        self._folded_at: tuple[Editor, int] | None = None
        self._tidy_nodes: set[tuple[Node, ...]] = set()

    def flattened(self, graph: Graph, *, merges_axes: bool = True) -> Graph:
        """Return the same function on as few axes as its ops allow."""
        if any(0 in value.type.shape for value in graph.values()):
            return graph  # nothing can be inferred from a product that is zero
        editor = Editor(graph)
        _rewrite(editor, slices.MOVING_RULES)
        self._tidy(editor, self._early_folds)
        _rewrite(editor, _UNIT_AXES)
        self._tidy(editor, self._early_folds)
        _rewrite(editor, reduces.NO_AXIS_RULES)
        reduces.merge_siblings(editor)
        _rewrite(editor, propagation.RULES)
        _rewrite(editor, scalars.RULES)

        graph = self._finished(editor)
        simplified = simplify_ops(graph, self.warnings)
        if simplified is not graph:
            editor = Editor(simplified)
        self._tidy(editor, self._early_folds)
        _rewrite(editor, sizes.EMPTY_RULES)
        if merges_axes:
            flattening.flatten(editor)
        _rewrite(editor, reshapes.TRIVIAL_RULES)
        # From here on, turning a reshaped fill into a fill would undo the flattening.
        self._tidy(editor, self._late_folds)
        interface.copy_returned_arguments(editor)
        _rewrite(editor, sizes.EMPTY_RULES)
        self._tidy(editor, self._late_folds)
        reduces.supply_starts(editor)
        return self._finished(editor)

    def tidied(self, graph: Graph) -> Graph:
        if graph.nodes in self._tidy_nodes:
            return graph
        editor = Editor(graph)
        self._tidy(editor, self._late_folds)
        return self._finished(editor)

    def with_joins_sunk(self, graph: Graph) -> Graph:
        editor = Editor(graph)
        interface.narrow_f64_constants(editor)
        _rewrite(editor, joins.SINKING_RULES)
        return self._finished(editor)

    def in_final_order(self, graph: Graph) -> Graph:
        constants_first = sorted(graph.nodes, key=lambda node: node.op != sizes.CONSTANT)
        editor = Editor(in_breadth_first_order(graph.replace(nodes=tuple(constants_first))))
        if graph.nodes not in self._tidy_nodes:
            self._tidy(editor, self._late_folds)
        _rewrite(editor, transposes.SWAP_RULES)
        return editor.graph()

    def _tidy(self, editor: Editor, folds: Rules) -> None:
        """Merge repeated ops and fold, as the compiler does between passes."""
        if self._folded_at == (editor, editor.edits):
            return
        editor.merge_repeats()
        merged = editor.edits
        editor.apply(folds, top_down=True)
        _rewrite(editor, joins.NORMAL_FORM_RULES)
        self._folded_at = (editor, merged)

    def _finished(self, editor: Editor) -> Graph:
        for at, cause in editor.cautions.items():
            self.warnings.append(warning("rewrite", f"{cause}; npujax keeps the values as written", at))
        graph = editor.graph()
        if self._folded_at == (editor, editor.edits):
            self._tidy_nodes.add(graph.nodes)
        return graph
